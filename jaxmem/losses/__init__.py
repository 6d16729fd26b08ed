"""Contrastive losses whose memory does not grow with the number of devices.

Each takes one device's normalised embeddings and returns the loss of the global batch, the same
float32 scalar on every device. They follow the conventions of `lax.pmean`: after differentiating
inside `pmap`, or inside `shard_map` with `check_vma=False`, take `pmean` of the parameter
gradients. In every other case, reduce nothing. Under plain `jit` they take the global batch, and
map themselves over its mesh.

To learn how they work, read `reference.py` first.
"""

from jaxmem.losses._distillation import distillation_loss
from jaxmem.losses._sigmoid import sigmoid_loss
from jaxmem.losses._softmax import softmax_loss

__all__ = ["distillation_loss", "sigmoid_loss", "softmax_loss"]
