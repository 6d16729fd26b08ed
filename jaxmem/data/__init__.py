"""Input: sources of raw examples, the `pp` string, and the loader that batches them."""

from jaxmem.data.negatives import HardNegatives
from jaxmem.data.opening import open_for_training, open_source
from jaxmem.data.opening import register as register_source
from jaxmem.data.pixels.images import check_mask_size, decode_labels, encode_png
from jaxmem.data.pixels.resampling import resize
from jaxmem.data.pp import Pipeline
from jaxmem.data.pp import parse as parse_pp
from jaxmem.data.pp.ops_image import sides_of
from jaxmem.data.pp.registry import Transform
from jaxmem.data.pp.registry import register as register_op
from jaxmem.data.source import BadRecord, Example, Source
from jaxmem.data.tfds.digits import digit_pools
from jaxmem.data.tokenizers import load_tokenizer

__all__ = [
    "BadRecord",
    "Example",
    "HardNegatives",
    "Pipeline",
    "Source",
    "Transform",
    "check_mask_size",
    "decode_labels",
    "digit_pools",
    "encode_png",
    "load_tokenizer",
    "open_for_training",
    "open_source",
    "parse_pp",
    "register_op",
    "register_source",
    "resize",
    "sides_of",
]
