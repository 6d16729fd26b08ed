"""Contrastive losses whose memory does not grow with the number of devices.

Both take one device's normalised embeddings and return the loss of the global batch, the same
float32 scalar on every device. They follow the conventions of `lax.pmean`: after differentiating
inside `pmap`, or inside `shard_map` with `check_vma=False`, take `pmean` of the parameter
gradients. In every other case, reduce nothing.

To learn how they work, read `reference.py` first.
"""

from jaxmem.losses._sigmoid import sigmoid_loss
from jaxmem.losses._softmax import softmax_loss

__all__ = ["sigmoid_loss", "softmax_loss"]
