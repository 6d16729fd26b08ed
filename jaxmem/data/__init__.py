"""Input: sources of raw examples, the `pp` string, and the loader that batches them."""

from jaxmem.data.pp import register as register_op
from jaxmem.data.sources import BadRecord

__all__ = ["BadRecord", "register_op"]
