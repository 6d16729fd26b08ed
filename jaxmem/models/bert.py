"""BERT as a text tower. RoBERTa and XLM-RoBERTa have the same layers."""

import dataclasses

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmem.models.layers import Keys, dropout, fold
from jaxmem.models.stacks import Gather
from jaxmem.models.towers import TextTower
from jaxmem.models.transformer import Encoder, Inits

_INIT = nn.initializers.normal(0.02)


class BertTower(TextTower):
    """A text transformer with a norm after each branch, which does not attend to padding.

    It has the attributes of `TextTower`. `pool_type` is `first`, or `mean`, which leaves out the
    padding. All of a text is BERT's first segment, and attention's weights get no dropout.
    """

    pool_type: str = "first"

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch tokens"], *, keys: Keys = None, gather: Gather = None
    ) -> Float[Array, "batch out"]:
        chex.assert_rank(tokens, 2)
        inits = Inits(_INIT, _INIT, _INIT, _INIT, mlp_bias_std=0.0)
        spec = dataclasses.replace(self.spec, post_norm=True, inits=inits)
        lengths = self.lengths(tokens)
        position_init = nn.initializers.normal(self.posemb_std) if self.posemb_std else _INIT
        x = nn.Embed(self.vocab_size, spec.width, embedding_init=_INIT)(tokens)
        x += self.param("segment_embedding", _INIT, (spec.width,))
        x += self.param("pos_embedding", position_init, (1, *x.shape[1:]))
        x = dropout(spec.norm("pre_norm")(x), spec.dropout, fold(keys, 0))
        encoder = Encoder(spec, final_norm=False, name="Encoder_0")
        x = encoder(x, lengths, keys=fold(keys, 1), gather=gather)
        if self.pool_type == "mean":
            is_text = jnp.arange(tokens.shape[1]) < lengths[:, None]
            x = x.mean(axis=1, where=is_text[..., None], dtype=jnp.float32)
        else:
            x = x[:, 0]
        if self.out_dim is None:
            return x
        return nn.Dense(self.out_dim, dtype=spec.compute.dtype, name="head")(x)

    @staticmethod
    def lengths(tokens: Int[Array, "batch tokens"]) -> Int[Array, " batch"]:
        """Returns how many tokens come before each text's padding, which is at least one.

        The id 0 pads. RoBERTa's texts start with that id, and in those the id 1 pads too.
        """
        is_roberta = tokens[:, :1] == 0
        may_pad = (tokens == 0) | (is_roberta & (tokens == 1))
        counts = jnp.arange(1, tokens.shape[1] + 1)
        return jnp.where(may_pad, 1, counts).max(axis=1)
