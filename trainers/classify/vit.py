"""big_vision's ViT classifier, and the `model` keys that describe it."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, checked, choice, limits, size
from jaxmem.data import encode_png, parse_pp
from jaxmem.errors import UserError
from jaxmem.models import ACTIVATIONS, Gather, ImageTower, Keys, Transformer

MODEL_KEYS = {
    **model_keys.IMAGE_KEYS,
    "pool_type": choice("gap", "tok", "tok_gap", "map", "0"),
    "posemb": choice("learn", "sincos2d"),
    "rep_size": None,
    "head_zeroinit": True,
    "dropout": Number(0.0, high=1),
    "activation": choice(*ACTIVATIONS, "swiglu"),
    "epsilon": Number(1e-6),
    "layer_scale": Number(0.0),
    "registers": Number(0, high=limits.WIDTH),
    "pre_norm": False,
    "final_norm": choice("before_pool", "after_pool", "none"),
    "proj_dim": size(None, limits.WIDTH),
}


class Classifier(nn.Module):
    """An image tower, then in float32 a projection and a tanh layer if wanted, and a head."""

    tower: ImageTower
    proj_dim: int | None
    rep_size: int
    num_classes: int
    head_zeroinit: bool
    head_bias: float

    def setup(self) -> None:
        nn.share_scope(self, self.tower)  # big_vision has the tower's parameters at the top.

    @nn.compact
    def __call__(
        self,
        image: Float[Array, "batch height across channels"],
        *,
        keys: Keys = None,
        gather: Gather = None,
    ) -> tuple[Float[Array, "batch classes"], Float[Array, "batch features"]]:
        """Returns the logits, and the features that the head sees. No classes mean no head."""
        x = self.tower(image, keys=keys, gather=gather).astype(jnp.float32)
        if self.proj_dim:
            x = nn.Dense(self.proj_dim, use_bias=False, name="projection")(x)
        if self.rep_size:
            x = jnp.tanh(nn.Dense(self.rep_size, name="pre_logits")(x))
        if not self.num_classes:
            return x, x
        kernel = nn.initializers.zeros if self.head_zeroinit else nn.linear.default_kernel_init
        bias = nn.initializers.constant(self.head_bias)
        return nn.Dense(self.num_classes, kernel_init=kernel, bias_init=bias, name="head")(x), x


def model_of(config: ConfigDict) -> ConfigDict:
    """Returns `config.model`. An unset `res` becomes the size that `input.pp` gives any image."""
    model = ConfigDict(config.model.to_dict(), type_safe=False)
    if model.res is None:
        model.res = _fixed_size(config.input.pp)
    return model


def _fixed_size(pp: str) -> tuple[int, ...] | None:
    """Returns the height and width that `pp` gives two blank images, if both get the same."""
    prepare = parse_pp(pp).only("image").host
    rng = np.random.default_rng(0)
    sizes = set()
    for shape in (600, 640), (660, 620):
        try:
            image = prepare({"image": encode_png(np.zeros(shape))}, rng)["image"]
            sizes.add(np.shape(image)[:2] or None)
        except (UserError, ValueError):  # It is for other images than these.
            return None
    return sizes.pop() if len(sizes) == 1 else None


def classifier(config: ConfigDict, model: ConfigDict, num_classes: int) -> Classifier:
    """Returns the network of these `model` keys."""
    spec = Transformer(
        *model_keys.sizes(model),
        activation=model.activation,
        epsilon=model.epsilon,
        dropout=model.dropout,
        layer_scale=model.layer_scale,
        compute=model_keys.compute(config),
    )
    if model.posemb == "sincos2d" and (spec.width % 4 or spec.width < 8):
        raise UserError("model.posemb=sincos2d needs a model.width of 8, 12, 16 and so on.")
    rep_size = spec.width if model.rep_size is True else model.rep_size
    tower = ImageTower(
        spec,
        model_keys.patch_size(model),
        model.pool_type,
        clip=model.pre_norm,
        posemb=model.posemb,
        registers=model.registers,
        final_norm=model.final_norm,
    )
    return Classifier(
        tower=tower,
        proj_dim=model.proj_dim,
        rep_size=checked("model.rep_size", rep_size, size(None, limits.WIDTH)) if rep_size else 0,
        num_classes=num_classes,
        head_zeroinit=model.head_zeroinit,
        head_bias=config.init_head_bias,
    )
