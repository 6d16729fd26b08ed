"""Input: sources of raw examples, the `pp` string, and the loader that batches them."""

from jaxmem.data.pp import register as register_op

__all__ = ["register_op"]
