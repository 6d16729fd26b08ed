"""A teacher's softmax as the target. One sweep finds all normalisers, a second the gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from jaxmem.errors import UserError
from jaxmem.losses import _arguments, _common
from jaxmem.losses._arguments import Examples
from jaxmem.losses._block import LOWEST, Total
from jaxmem.losses._mapping import on_each_device
from jaxmem.losses._partition import Partition
from jaxmem.losses._sweep import sweep
from jaxmem.losses._tiles import Arrays, Identities, Pairs

_NORMALISERS = Total((2,), add=jnp.logaddexp)
"""The student's, and the teacher's."""


class _Model(NamedTuple):
    """One model's embeddings of this device's images and texts, and its temperature."""

    x: jax.Array
    y: jax.Array
    t: jax.Array


def distillation_loss(
    zimg: ArrayLike,
    ztxt: ArrayLike,
    temperature: ArrayLike,
    teacher_img: ArrayLike,
    teacher_txt: ArrayLike,
    teacher_temperature: ArrayLike,
    *,
    axis_name: Any = None,
    mesh: Mesh | None = None,
    collective: str = "ppermute",
    backward: str = "fused",
    tile: int | None = None,
) -> Float[Array, ""]:
    """Returns the cross-entropy from the teacher's softmax to the student's, as open_clip does.

    That is −Σⱼ teacher(j | i) · log student(j | i), averaged over the images i of the global batch,
    and then with the same for the texts. The teacher embeds the same examples, at any width, and
    gets no gradient. Fused, it costs four matmuls of the student's width and two of the teacher's,
    and holds a tile for each. The other arguments are those of `sigmoid_loss`.
    """
    partition = Partition(axis_name, mesh, collective, backward, tile)
    student = _arguments.examples(zimg, ztxt)
    teacher = _arguments.examples(teacher_img, teacher_txt, names="teacher_img and teacher_txt")
    if len(teacher.x) != len(student.x):
        raise UserError(
            f"The teacher must embed the student's {len(student.x)} examples, "
            f"but teacher_img has {len(teacher.x)} rows."
        )
    temperatures = (
        _arguments.scalar("temperature", temperature),
        lax.stop_gradient(_arguments.scalar("teacher_temperature", teacher_temperature)),
    )
    examples = student, lax.stop_gradient(teacher)
    return on_each_device(_local, partition, examples, None, temperatures)


def _local(
    partition: Partition, examples: tuple[Examples, Examples], negatives: None, temperatures: Arrays
) -> jax.Array:
    student, teacher = (_Model(z.x, z.y, t) for z, t in zip(examples, temperatures, strict=True))
    summed_loss = _fused if partition.backward == "fused" else _autodiff
    return _common.batch_mean(summed_loss(partition, student, teacher), len(student.x), partition)


def _autodiff(partition: Partition, student: _Model, teacher: _Model) -> jax.Array:
    def direction(queries: Arrays, keys: Arrays) -> jax.Array:
        unrolled = _common.unrolled_blocks(len(student.x), keys, Identities(), partition)
        blocks = [_logits(student, teacher, queries, block) for block, _ in unrolled]
        learned, taught = (jnp.concatenate(x, axis=1) for x in zip(*blocks, strict=True))
        return -jnp.sum(jax.nn.softmax(taught) * jax.nn.log_softmax(learned))

    images, texts = (student.x, teacher.x), (student.y, teacher.y)
    return (direction(images, texts) + direction(texts, images)) / 2


def _logits(student: _Model, teacher: _Model, rows: Arrays, columns: Arrays) -> Arrays:
    """Returns both models' logits. `rows` and `columns` start with each one's embeddings."""
    learned = student.t * _common.cosines(rows[0], columns[0])
    taught = teacher.t * _common.cosines(rows[1], columns[1])
    return learned, taught


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(partition: Partition, student: _Model, teacher: _Model) -> jax.Array:
    return _forward(partition, student, teacher)[0]


def _forward(partition: Partition, student: _Model, teacher: _Model) -> tuple[jax.Array, _Model]:
    """Returns this device's summed loss, and the student's gradients."""

    def normalisers(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        both = [pairs.counted(x, LOWEST) for x in _logits(student, teacher, rows, columns)]
        for_rows = jnp.stack([_common.logsumexp(x, 1) for x in both], axis=1)
        for_columns = jnp.stack([_common.logsumexp(x, 0) for x in both], axis=1)
        return (for_rows,), for_columns

    def cross_entropy(rows: Arrays, columns: Arrays, pairs: Pairs) -> tuple[Arrays, jax.Array]:
        """In each direction, a logit's gradient is the difference of its two probabilities."""
        learned, taught = _logits(student, teacher, rows, columns)
        (x, _, row_norms), (y, _, column_norms) = rows, columns
        loss = g = jnp.float32(0)
        for norms in row_norms[:, None], column_norms[None]:
            log_guess = learned - norms[..., 0]
            target = jnp.exp(taught - norms[..., 1])
            loss -= target * log_guess
            g += jnp.exp(log_guess) - target
        dx, dy = _common.pull_back(pairs.counted(g, 0.0), x, y)
        return (pairs.counted(loss, 0.0).sum(axis=1), dx), dy

    each_pair = functools.partial(sweep, ids=Identities(), partition=partition)
    rows, columns = (student.x, teacher.x), (student.y, teacher.y)
    (by_row,), by_column = each_pair(normalisers, rows, columns, (_NORMALISERS,), _NORMALISERS)
    normalised = (*rows, by_row), (*columns, by_column)
    gradient = Total(student.x.shape[1:], dtype=student.x.dtype)
    (loss, dx), dy = each_pair(cross_entropy, *normalised, (Total(), gradient), gradient)
    return loss.sum() / 2, _Model(*_common.gradients(dx, dy, student.x, student.t))


def _backward(partition: Partition, gradients: _Model, of_loss: jax.Array) -> tuple[_Model, None]:
    """Only scales what `_forward` has computed, which is the sum of both directions."""
    return jax.tree.map(lambda g: (g * (of_loss / 2)).astype(g.dtype), gradients), None


_fused.defvjp(_forward, _backward)
