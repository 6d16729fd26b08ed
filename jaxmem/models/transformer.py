"""Transformer layers with big_vision's parameter names."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxmem.models.attention import KEPT, Valid, attend, chosen
from jaxmem.models.dense import Weights, jointly
from jaxmem.models.layers import Keys, LayerNorm, dropout, fold
from jaxmem.models.remat import Compute, activation
from jaxmem.models.stacks import Gather, run_stack

STACKED = r"(.*/)?encoderblock/.*"
"""Matches the parameters that have a leading depth axis."""

VARIANTS = {  # Width, depth, MLP width, heads.
    "mu": (32, 1, 128, 2),
    "Ti": (192, 12, 768, 3),
    "S": (384, 12, 1536, 6),
    "M": (512, 12, 2048, 8),
    "B": (768, 12, 3072, 12),
    "L": (1024, 24, 4096, 16),
    "So400m": (1152, 27, 4304, 16),
    "H": (1280, 32, 5120, 16),
    "g": (1408, 40, 6144, 16),
    "G": (1664, 48, 8192, 16),
    "e": (1792, 56, 15360, 16),
}
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}
Tokens = Float[Array, "batch tokens width"]
_Initializer = Callable[..., jax.Array]
_XAVIER = nn.initializers.xavier_uniform()


@dataclasses.dataclass(frozen=True)
class Inits:
    """How a block's weights start. The defaults are big_vision's."""

    qkv: _Initializer = _XAVIER
    attention_out: _Initializer = _XAVIER
    mlp_in: _Initializer = _XAVIER
    mlp_out: _Initializer = _XAVIER
    mlp_bias_std: float = 1e-6


@dataclasses.dataclass(frozen=True)
class Transformer:
    """The sizes and conventions of a stack of blocks.

    Unless `layer_scale` is 0, each branch ends in a learned factor for each channel, which starts
    at that value. `activation` is one of `ACTIVATIONS`, or "swiglu", for which the MLP's first
    layer gives `mlp_dim` gates and then as many values. With `post_norm`, the blocks are BERT's.
    """

    width: int
    depth: int
    mlp_dim: int
    num_heads: int
    activation: str = "gelu_tanh"
    epsilon: float = 1e-6
    causal: bool = False
    dropout: float = 0.0
    inits: Inits = dataclasses.field(default_factory=Inits)
    compute: Compute = dataclasses.field(default_factory=Compute)
    layer_scale: float = 0.0
    post_norm: bool = False

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(self.epsilon, self.compute.dtype, name=name)


class Attention(nn.Module):
    """Multi-head attention from `x` to `context`."""

    spec: Transformer

    @nn.compact
    def __call__(self, x: Tokens, context: jax.Array, valid: Valid = None) -> Tokens:
        spec = self.spec
        dtype = spec.compute.dtype
        heads = (spec.num_heads, spec.width // spec.num_heads)
        query, key, value = (
            Weights((spec.width,), heads, spec.inits.qkv, dtype, name=name)()
            for name in ("query", "key", "value")
        )
        queries = jax.ShapeDtypeStruct((*x.shape[:2], *heads), dtype)
        rows, context_rows = x.reshape(-1, spec.width), context.reshape(-1, spec.width)
        # The fused kernel would need the three parts of one product copied out.
        if x is context and chosen(spec.compute.attention, queries, x.shape[1], valid) != "cudnn":
            qkv = jointly([query, key, value], rows)
        else:
            qkv = [query(rows), key(context_rows), value(context_rows)]
        q, k, v = (y.reshape(len(x), -1, *heads) for y in qkv)
        y = attend(q, k, v, valid, causal=spec.causal, implementation=spec.compute.attention)
        out = Weights(heads, (spec.width,), spec.inits.attention_out, dtype, name="out")()
        return out(y.reshape(rows.shape)).reshape(x.shape)


def _swiglu(x: Float[Array, "*batch doubled"]) -> Float[Array, "*batch hidden"]:
    gates, values = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gates) * values


class MlpBlock(nn.Module):
    """Two dense layers around an activation."""

    spec: Transformer

    @nn.compact
    def __call__(self, x: Tokens, keys: Keys = None) -> Tokens:
        spec = self.spec
        bias_init = nn.initializers.normal(spec.inits.mlp_bias_std)
        weights = functools.partial(Weights, dtype=spec.compute.dtype, bias_init=bias_init)
        is_gated = spec.activation == "swiglu"
        hidden = 2 * spec.mlp_dim if is_gated else spec.mlp_dim
        up = weights((spec.width,), (hidden,), spec.inits.mlp_in, name="Dense_0")()
        down = weights((spec.mlp_dim,), (spec.width,), spec.inits.mlp_out, name="Dense_1")()
        y = up(x)
        y = checkpoint_name(y, "product")  # For the remat policy "dots".
        y = activation(_swiglu if is_gated else ACTIVATIONS[spec.activation])(y)
        y = dropout(y, spec.dropout, keys)
        return down(y)


class Block(nn.Module):
    """Self-attention, then an MLP, each on a normalised copy and added back."""

    spec: Transformer

    @nn.compact
    def __call__(self, x: Tokens, valid: Valid, *, keys: Keys) -> Tokens:
        spec = self.spec
        y = spec.norm("LayerNorm_0")(x)
        y = Attention(spec, name="MultiHeadDotProductAttention_0")(y, y, valid)
        x += dropout(self._scaled(y, 0), spec.dropout, fold(keys, 0))
        x = checkpoint_name(x, KEPT)
        y = spec.norm("LayerNorm_1")(x)
        y = MlpBlock(spec)(y, fold(keys, 1))
        return x + dropout(self._scaled(y, 1), spec.dropout, fold(keys, 2))

    @nn.nowrap
    def _scaled(self, y: Tokens, branch: int) -> Tokens:
        if not self.spec.layer_scale:
            return y
        start = nn.initializers.constant(self.spec.layer_scale)
        return y * self.param(f"layer_scale_{branch}", start, y.shape[-1:]).astype(y.dtype)


class PostNormBlock(nn.Module):
    """Self-attention, then an MLP, each added to its input and then normalised."""

    spec: Transformer

    @nn.compact
    def __call__(self, x: Tokens, valid: Valid, *, keys: Keys) -> Tokens:
        spec = self.spec
        y = Attention(spec, name="MultiHeadDotProductAttention_0")(x, x, valid)
        x = checkpoint_name(x + dropout(y, spec.dropout, fold(keys, 0)), KEPT)
        x = spec.norm("LayerNorm_0")(x)
        y = MlpBlock(spec)(x)
        return spec.norm("LayerNorm_1")(x + dropout(y, spec.dropout, fold(keys, 1)))


class Encoder(nn.Module):
    """A stack of blocks, and by default a final norm."""

    spec: Transformer
    final_norm: bool = True

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        valid: Valid = None,
        *,
        keys: Keys = None,
        gather: Gather = None,
    ) -> Tokens:
        spec = self.spec
        block = PostNormBlock if spec.post_norm else Block
        x = run_stack(
            self,
            "encoderblock",
            block(spec, parent=None),
            spec.depth,
            x.astype(spec.compute.dtype),
            valid,
            keys=keys if spec.dropout else None,
            gather=gather,
            compute=spec.compute,
        )
        return spec.norm("encoder_norm")(x) if self.final_norm else x


class MAPHead(nn.Module):
    """Pools tokens by attention from one learned probe."""

    spec: Transformer

    @nn.compact
    def __call__(self, x: Tokens, valid: Valid = None) -> Float[Array, "batch width"]:
        spec = self.spec
        probe = self.param("probe", _XAVIER, (1, 1, spec.width))
        probe = jnp.broadcast_to(probe, (len(x), 1, spec.width))
        y = Attention(spec, name="MultiHeadDotProductAttention_0")(probe, x, valid)
        y += MlpBlock(spec)(spec.norm("LayerNorm_0")(y))
        return y[:, 0]
