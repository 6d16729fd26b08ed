"""Maps a loss over devices that its trace cannot see.

If only the `in_shardings` of a `jit` name the mesh, the trace is the same as for one device. JAX
tells the number of devices when it lowers the program. So the loss enters the trace as one
primitive, which is traced again for those devices if there are several.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType

OnMesh = Callable[[AbstractMesh, Any], Any]
"""From a mesh and a tree of arrays, a tree of results."""


def on_hidden_mesh(loss: OnMesh, arguments: Any) -> Any:
    """Returns what `loss` returns on the program's devices: a scalar, and then any statistics.

    The first array in `arguments` has a row for each example.
    """
    precision = jax.config.values["jax_default_matmul_precision"]

    def at_precision(mesh: AbstractMesh, arguments: Any) -> Any:
        with jax.default_matmul_precision(precision):  # The caller's `with` may have ended.
            return loss(mesh, arguments)

    return _loss(at_precision, arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loss(loss: OnMesh, arguments: Any) -> Any:
    return _deferred(loss, arguments)


@_loss.defjvp
def _with_tangent(loss: OnMesh, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """JAX cannot look into the primitive, so that also computes the gradient."""
    leaves, structure = jax.tree.flatten(*primals)
    floats = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]
    # In float16, the gradient of a mean may underflow and that of a sum overflow. This is between.
    scale = 2.0 ** (len(leaves[0]).bit_length() // 2)

    def with_gradient(mesh: AbstractMesh, leaves: list[jax.Array]) -> Any:
        def scaled(varied: dict[int, jax.Array]) -> tuple[jax.Array, Any]:
            merged = [varied.get(i, x) for i, x in enumerate(leaves)]
            result = loss(mesh, jax.tree.unflatten(structure, merged))
            return scale * jax.tree.leaves(result)[0], result

        return jax.grad(scaled, has_aux=True)({i: leaves[i] for i in floats})

    gradient, result = _deferred(with_gradient, leaves)
    steps = jax.tree.leaves(tangents)
    value, *statistics = jax.tree.leaves(result)
    changes = [jnp.sum(gradient[i].astype(value.dtype) * steps[i]) for i in floats]
    of_value = jnp.asarray(sum(changes) / scale, value.dtype)
    of_statistics = map(jnp.zeros_like, statistics)
    return result, jax.tree.unflatten(jax.tree.structure(result), [of_value, *of_statistics])


def _deferred(function: OnMesh, arguments: Any) -> Any:
    """Calls `function` through the primitive."""
    leaves, structure = jax.tree.flatten(arguments)

    def on_devices(count: int, *leaves: jax.Array) -> Any:
        parts = math.gcd(count, len(leaves[0]))
        sizes = parts, count // parts
        mesh = AbstractMesh(sizes, ("examples", "copies"), (AxisType.Auto, AxisType.Auto))
        return function(mesh, jax.tree.unflatten(structure, leaves))

    alone, shapes = jax.make_jaxpr(functools.partial(on_devices, 1), return_shape=True)(*leaves)
    results = _primitive.bind(*leaves, alone=alone, on_devices=on_devices)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower(ctx: mlir.LoweringRuleContext, *leaves: Any, alone: ClosedJaxpr, on_devices: Any) -> Any:
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)

    def mapped(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(on_devices(count, *leaves))

    return mlir.lower_fun(mapped if count > 1 else jaxpr_as_fun(alone))(ctx, *leaves)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, alone: ClosedJaxpr, **_: Any) -> Any:
    """Only second derivatives come here."""
    return jax.jvp(jaxpr_as_fun(alone), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _vmap(leaves: Sequence[Any], axes: Sequence[Any], *, alone: ClosedJaxpr, **_: Any) -> Any:
    results = jax.vmap(jaxpr_as_fun(alone), tuple(axes))(*leaves)
    return results, [0] * len(results)


_primitive = Primitive("jaxmem_loss")
_primitive.multiple_results = True
_primitive.def_impl(lambda *leaves, alone, **_: jaxpr_as_fun(alone)(*leaves))
_primitive.def_abstract_eval(lambda *leaves, alone, **_: alone.out_avals)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _vmap
