"""BatchNorm over all devices, for any Flax model. It imports nothing else of jaxmem."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

__all__ = ["SyncBatchNorm", "convert_model"]

_M = TypeVar("_M", bound=nn.Module)
_Mask = jax.Array | None
_Moments = tuple[jax.Array, jax.Array, jax.Array]
"""The count, the mean and the variance."""
_SYNCHRONIZED = jax.make_user_context()
"""Part of the key of `jit`'s cache, so that a model and its conversion share no trace."""


class SyncBatchNorm(nn.BatchNorm):
    """`nn.BatchNorm` whose statistics are those of the whole batch along `axis_name`.

    It has the same arguments and variables, and the same automatic name. Devices may have unequal
    numbers of real examples, or none, as `mask` says. The variance is centred before it is
    squared, in float32 at least, whatever `use_fast_variance` and `force_float32_reductions` are.

    The forward pass has one all-reduce, of three numbers for each channel and device. The backward
    pass has one, of two numbers for each channel. A remat policy can keep the statistics by the
    name "batch_statistics".

    Attributes:
        unbiased_running_var: Whether the running variance gets the factor n / (n − 1). With
            `momentum=0.9`, that is PyTorch's convention.
    """

    unbiased_running_var: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: _Mask = None
    ) -> jax.Array:
        return _batch_norm(self, self.axis_name, x, use_running_average, mask=mask)


# Flax names an unnamed layer after its class. So existing checkpoints fit: they have BatchNorm_0.
SyncBatchNorm.__name__ = "BatchNorm"


def convert_model(model: _M, axis_name: Hashable) -> _M:
    """Returns `model` with every BatchNorm inside it synchronized over `axis_name`.

    The result is an instance of a subclass, and takes the same variables. `model` is unchanged.
    """
    originals = [inspect.unwrap(kind.__call__) for kind in (nn.BatchNorm, SyncBatchNorm)]

    def intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if inspect.unwrap(context.orig_method.func) in originals:
            return _batch_norm(context.module, axis_name, *args, **kwargs)
        return proceed(*args, **kwargs)

    def synchronized(method: Callable[..., Any]) -> Callable[..., Any]:
        @nn.nowrap
        def call(*args: Any, **kwargs: Any) -> Any:
            with nn.intercept_methods(intercept), _SYNCHRONIZED(axis_name):
                return method(*args, **kwargs)

        return call

    kind = type(model)
    methods = {}
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        # Flax marks the methods that it wraps, which are those that may call layers.
        is_models_own = hasattr(method, "method_handler_wrapped") and not hasattr(nn.Module, name)
        if is_models_own or name in ("apply", "__call__"):
            methods[name] = synchronized(method)
    subclass = type(kind.__name__, (kind,), methods)
    fields = [f.name for f in dataclasses.fields(model) if f.init and f.name != "parent"]
    return subclass(**{name: getattr(model, name) for name in fields})


def _batch_norm(
    layer: nn.BatchNorm,
    axis_name: Hashable,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: _Mask = None,
) -> jax.Array:
    """Does the work of `layer`, with its variables, and with statistics over `axis_name`."""
    features = sorted({axis % x.ndim for axis in jax.tree.leaves(layer.axis)})
    shape = [x.shape[axis] for axis in features]
    broadcastable = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    running = [
        layer.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32),
        layer.variable("batch_stats", "var", jnp.ones, shape, jnp.float32),
    ]
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))

    if nn.merge_param("use_running_average", layer.use_running_average, use_running_average):
        mean, var = (kept.value.reshape(broadcastable) for kept in running)
    else:
        axes = tuple(axis for axis in range(x.ndim) if axis not in features)
        devices = _Devices(None if layer.is_initializing() else axis_name, layer.axis_index_groups)
        count, mean, var = _moments(axes, devices, wide, mask)
        if not layer.is_initializing():
            unbiased = isinstance(layer, SyncBatchNorm) and layer.unbiased_running_var
            factor = count / jnp.maximum(count - 1, 1) if unbiased else 1
            for kept, new in zip(running, (mean, var * factor), strict=True):
                moved = layer.momentum * kept.value + (1 - layer.momentum) * new.reshape(shape)
                kept.value = jnp.where(count.reshape(shape) > 0, moved, kept.value)
        # Under `check_vma`, this is where they start to vary: both at once, for one all-reduce.
        mean, var = jnp.stack([mean, var]) + jnp.zeros_like(wide, shape=())

    gain = lax.rsqrt(var + layer.epsilon)
    y = wide - mean
    if scale is not None:
        gain = gain * scale.reshape(broadcastable)
    y = y * gain
    if bias is not None:
        y = y + bias.reshape(broadcastable)
    return y.astype(nn.dtypes.canonicalize_dtype(x, scale, bias, dtype=layer.dtype))


@dataclasses.dataclass(frozen=True)
class _Devices:
    """The devices that share statistics. Without an `axis_name`, it is this one alone."""

    axis_name: Hashable
    groups: Sequence[Sequence[int]] | None

    def total(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name, axis_index_groups=self.groups)

    def rows(self, x: jax.Array) -> jax.Array:
        """Stacks all devices' `x` by a sum, which JAX knows to be the same on all of them."""
        if self.axis_name is None:
            return x[None]
        own = jnp.arange(lax.axis_size(self.axis_name)) == lax.axis_index(self.axis_name)
        return self.total(jnp.where(own.reshape(-1, *[1] * x.ndim), x, 0))


def _sum(x: jax.Array, axes: tuple[int, ...], mask: _Mask) -> jax.Array:
    if mask is not None:
        x = jnp.where(mask, x, 0)
    return x.sum(axes, keepdims=True)


def _combined_moments(
    axes: tuple[int, ...], devices: _Devices, x: jax.Array, mask: _Mask
) -> _Moments:
    """Returns the moments of the whole batch, from each device's own by Chan's formula."""
    total = _sum(x, axes, mask)
    if mask is None:
        count = jnp.full_like(total, math.prod(x.shape[axis] for axis in axes))
    else:
        count = _sum(jnp.ones_like(x), axes, mask)
    mean = total / jnp.maximum(count, 1)
    own = jnp.stack([count, mean, _sum(jnp.square(x - mean), axes, mask)])
    counts, means, squares = devices.rows(own).swapaxes(0, 1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / jnp.maximum(count, 1)
    var = (squares + counts * jnp.square(means - mean)).sum(0) / jnp.maximum(count, 1)
    count, mean, var = checkpoint_name(jnp.stack([count, mean, var]), "batch_statistics")
    return count, mean, var


_moments = jax.custom_jvp(_combined_moments, nondiff_argnums=(0, 1))


@_moments.defjvp
def _moments_jvp(
    axes: tuple[int, ...],
    devices: _Devices,
    primals: tuple[jax.Array, _Mask],
    tangents: tuple[jax.Array, _Mask],
) -> tuple[_Moments, _Moments]:
    """Differentiates from the global statistics alone, so that no device's own are saved."""
    x, mask = primals
    dx, _ = tangents
    count, mean, var = _combined_moments(axes, devices, x, mask)
    centred = x - mean if mask is None else jnp.where(mask, x - mean, 0)
    sums = jnp.stack([_sum(dx, axes, mask), 2 * _sum(centred * dx, axes, mask)])
    d_mean, d_var = devices.total(sums) / jnp.maximum(count, 1)
    return (count, mean, var), (jnp.zeros_like(count), d_mean, d_var)
