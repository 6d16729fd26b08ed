"""The layers and towers that methods share. They take plain arguments and know no config."""

from jaxmem.models.attention import attend
from jaxmem.models.bert import BertTower
from jaxmem.models.layers import Keys, LayerNorm, dropout, fold, init_at_once, l2_normalize
from jaxmem.models.remat import Compute, recomputed
from jaxmem.models.stacks import Gather, run_layer, run_stack
from jaxmem.models.towers import ImageTower, PatchEmbedding, TextTower, sincos2d
from jaxmem.models.transformer import ACTIVATIONS, STACKED, Encoder, Inits, Transformer

__all__ = [
    "ACTIVATIONS",
    "STACKED",
    "BertTower",
    "Compute",
    "Encoder",
    "Gather",
    "ImageTower",
    "Inits",
    "Keys",
    "LayerNorm",
    "PatchEmbedding",
    "TextTower",
    "Transformer",
    "attend",
    "dropout",
    "fold",
    "init_at_once",
    "l2_normalize",
    "recomputed",
    "run_layer",
    "run_stack",
    "sincos2d",
]
