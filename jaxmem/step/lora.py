"""LoRA (arXiv 2106.09685), for any trainer: its functions see kernel + alpha / rank · a @ b.

The adapters are parameters beside their kernel. A layered kernel gets its sum in `Context.gather`,
so that only one layer's sum exists at a time. `models/dense.py` spares such a kernel its gradient.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import engine_value, has_own_lora
from jaxmem.errors import UserError
from jaxmem.runtime import mapped
from jaxmem.runtime.marks import Adapted
from jaxmem.step.rules import matches
from jaxmem.trainer import Clock, Trainer, Variables


def is_wanted(config: ConfigDict) -> bool:
    """Whether the config asks the engine for adapters."""
    return bool((engine_value(config, "lora") or {}).get("rank"))


def scale(lora: Mapping[str, Any]) -> float:
    """Returns alpha / rank. An alpha of 0 stands for the rank."""
    return (lora["alpha"] or lora["rank"]) / lora["rank"]


def _adapters(kernel: str) -> tuple[str, str]:
    """Returns the names of a kernel's `a` and `b`."""
    layer = kernel.removesuffix("kernel")
    return f"{layer}lora_a", f"{layer}lora_b"


def _adapted(params: Mapping[str, Any]) -> list[str]:
    """Returns the names of the kernels that have adapters."""
    kernels = [name for name in params if name.endswith("kernel")]
    return [name for name in kernels if all(x in params for x in _adapters(name))]


def adapters(params: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns `a` and `b` by the name of their kernel, from flat parameters."""
    names = {kernel: _adapters(kernel) for kernel in _adapted(params)}
    return {kernel: (params[a], params[b]) for kernel, (a, b) in names.items()}


def _joined(params: trees.Tree, join: Callable[[str, Any, Any, Any], Any]) -> trees.Tree:
    """Replaces each kernel and its adapters by `join(name, kernel, a, b)`."""
    flat = trees.flatten(params)
    for name in _adapted(flat):
        a, b = _adapters(name)
        flat[name] = join(name, flat[name], flat.pop(a), flat.pop(b))
    return trees.unflatten(flat)


def merged(variables: Variables, config: Mapping[str, Any]) -> Variables:
    """Returns a run's NumPy variables as they would be without adapters and `frozen_dtype`."""
    return merged_flat(trees.flatten(variables._asdict()), config)


def merged_flat(flat: dict[str, np.ndarray], config: Mapping[str, Any]) -> Variables:
    """Like `merged`, for a dict with names such as `params/head/kernel`, which it changes.

    It replaces one array at a time, so each old one is freed unless the caller holds it.
    """
    if config.get("frozen_dtype") == "bfloat16":
        for name in sorted(flat, key=lambda name: -flat[name].size):
            if flat[name].dtype == "bfloat16":
                flat[name] = mapped.loaded(flat[name], np.float32)
    if "lora" in config and not has_own_lora(config) and config["lora"]["rank"]:
        for name in _adapted(flat):
            a, b = (flat.pop(adapter) for adapter in _adapters(name))
            kernel = mapped.empty(flat[name].shape, np.float32)
            np.matmul(scale(config["lora"]) * a, b, out=kernel.reshape(*a.shape[:-1], -1))
            kernel += flat[name]
            flat[name] = kernel
    parts = trees.unflatten(flat)
    return Variables(*(parts.get(name, {}) for name in Variables._fields))


def bare(params: trees.Tree) -> trees.Tree:
    """Returns the parameters without their adapters."""
    return _joined(params, lambda _, kernel, *adapters: kernel)


def weakened(params: Mapping[str, Any], share: float, except_for: Container[str]) -> dict[str, Any]:
    """Returns each `b` that leaves this share of its adapter's effect, but for some kernels."""
    names = [_adapters(kernel) for kernel in _adapted(params) if kernel not in except_for]
    return {b: share * params[b] for _, b in names}


def silenced(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the zeros that switch off the adapters among these flat parameters."""
    return {b: params[b] * 0 for _, b in map(_adapters, _adapted(params))}


class _Matrix(NamedTuple):
    """A kernel seen as a matrix. `depth` is empty, or holds the number of stacked layers."""

    depth: tuple[int, ...]
    inputs: int
    outputs: int


class Adaptation:
    """The adapters that a config asks for.

    Attributes:
        trainer: The one given, with the adapters among its parameters.
        eligible: Whether each parameter, or each of its layers, may be trained.
    """

    def __init__(self, trainer: Trainer, config: ConfigDict) -> None:
        self._base = trainer
        self._rank = config.lora.rank
        self._scale = scale(config.lora)
        params = trees.flatten(jax.eval_shape(trainer.init, jax.random.key(0)).params)
        if config.lora.whole is None:
            whole = {name: np.bool(re.fullmatch(trainer.heads, name)) for name in params}
        else:
            whole = self._select("whole", config.lora.whole, params, "parameter")
        dense = {name: x for name, x in params.items() if self._is_dense(name, x.shape)}
        if not dense:
            raise UserError("lora.rank needs dense layers, but no parameter is such a kernel.")
        targets = self._select("targets", config.lora.targets or ".*", dense, "dense kernel")

        self._matrices: dict[str, _Matrix] = {}
        self.eligible = dict(whole)
        for name in dense:
            layers = targets[name] & ~whole[name]
            if layers.any():
                self._matrices[name] = self._matrix(name, params)
                mask = layers.reshape(-1, 1, 1) if layers.ndim else layers
                self.eligible |= dict.fromkeys(_adapters(name), mask)
        self.trainer = dataclasses.replace(
            trainer,
            init=self._init,
            forward=self._seeing_sums(trainer.forward),
            loss=self._seeing_sums(trainer.loss),
            predict={name: self._seeing_sums(f) for name, f in trainer.predict.items()},
            stacked=self._with_adapters(trainer.stacked),
            layered=self._with_adapters(trainer.layered),
            after_update=self._after_update if trainer.after_update else None,
            load_pretrained=self._load_pretrained if trainer.load_pretrained else None,
            without_init="LoRA adapts random weights",
        )

    def _select(
        self, key: str, regexes: Any, params: Mapping[str, Any], what: str
    ) -> dict[str, Any]:
        """Returns whether the regexes of `lora.KEY` match each parameter, or each of its layers.

        A regex matches one or more whole parts of a name, such as `query` or `img/.*`.
        """
        regexes = [regexes] if isinstance(regexes, str) else regexes
        if not isinstance(regexes, list | tuple) or not all(isinstance(x, str) for x in regexes):
            raise UserError(f"lora.{key} must be a regex or a list of them, not {regexes!r}.")
        chosen: dict[str, Any] = dict.fromkeys(params, np.False_)
        for regex in regexes:
            try:
                parts = f"(?:.*[/.])?(?:{re.compile(regex).pattern})(?:[/.].*)?"
                found = {
                    k: matches(parts, k, x.shape, self._base.stacked) for k, x in params.items()
                }
            except re.error as error:
                raise UserError(f"lora.{key}: {regex!r} is not a regex ({error}).") from error
            if not any(x.any() for x in found.values()):
                raise UserError(f"lora.{key}: {regex!r} matches no {what}, such as {min(params)}.")
            chosen = {name: x | found[name] for name, x in chosen.items()}
        return chosen

    def _depth_axes(self, name: str) -> int:
        return 1 if re.fullmatch(self._base.stacked, name) else 0

    def _is_dense(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a parameter is the kernel of a dense layer or of a 1×1 convolution."""
        if name.split("/")[-1] != "kernel":
            return False
        layer_shape = shape[self._depth_axes(name) :]
        return len(layer_shape) in (2, 3) or layer_shape[:2] == (1, 1)

    def _matrix(self, name: str, params: Mapping[str, jax.ShapeDtypeStruct]) -> _Matrix:
        """Returns a kernel's sides. Its outputs have the axes of its bias: two for split heads."""
        depth_axes = self._depth_axes(name)
        shape = params[name].shape
        bias = params.get(name.removesuffix("kernel") + "bias")
        output_axes = 1 if bias is None else bias.ndim - depth_axes
        layer_shape = shape[depth_axes:]
        return _Matrix(
            depth=shape[:depth_axes],
            inputs=math.prod(layer_shape[:-output_axes]),
            outputs=math.prod(layer_shape[-output_axes:]),
        )

    def _with_adapters(self, regex: str) -> str:
        """Returns a regex that also matches the adapters of each kernel that `regex` matches."""
        kernels = [name for name in self._matrices if re.fullmatch(regex, name)]
        names = [adapter for name in kernels for adapter in _adapters(name)]
        missed = [re.escape(name) for name in names if not re.fullmatch(regex, name)]
        return "|".join([regex, *missed])

    def _init(self, key: jax.Array) -> Variables:
        """Starts `a` as PyTorch starts a linear layer, and `b` at zero."""
        variables = self._base.init(key)
        params = trees.flatten(variables.params)
        names = sorted(self._matrices)
        matrices = [self._matrices[name] for name in names]
        ends = np.cumsum([math.prod(x.depth) * x.inputs * self._rank for x in matrices])
        numbers = jax.random.uniform(jax.random.fold_in(key, 2**31), (ends[-1],), minval=-1)
        draws = jnp.split(numbers, ends[:-1])
        for name, (depth, inputs, outputs), draw in zip(names, matrices, draws, strict=True):
            a, b = _adapters(name)
            params[a] = draw.reshape(*depth, inputs, self._rank) / math.sqrt(inputs)
            params[b] = jnp.zeros((*depth, self._rank, outputs))
        return variables._replace(params=trees.unflatten(params))

    def _seeing_sums(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that takes the variables first and the context last."""

        def join(name: str, kernel: Any, a: Any, b: Any) -> Adapted | jax.Array:
            adapted = Adapted(kernel, a, b, self._scale)
            return adapted if re.fullmatch(self._base.layered, name) else adapted.total()

        def is_adapted(x: Any) -> bool:
            return isinstance(x, Adapted)

        def wrapped(variables: Variables, *others: Any) -> Any:
            *arguments, ctx = others

            def gather(tree: trees.Tree) -> trees.Tree:
                whole = ctx.gather(tree) if ctx.gather else tree
                return jax.tree.map(
                    lambda x: x.total() if is_adapted(x) else x, whole, is_leaf=is_adapted
                )

            params = _joined(variables.params, join)
            own = dataclasses.replace(ctx, gather=gather)
            return function(variables._replace(params=params), *arguments, own)

        return wrapped

    def _after_update(self, variables: Variables, clock: Clock) -> Variables:
        """Shows the trainer's hook the adapted kernels, which an average must follow.

        What the hook does to those kernels is dropped.
        """
        assert self._base.after_update
        sums = _joined(variables.params, lambda _, k, a, b: Adapted(k, a, b, self._scale).total())
        new = self._base.after_update(variables._replace(params=sums), clock)
        others = {k: x for k, x in trees.flatten(new.params).items() if k not in self._matrices}
        return new._replace(params=trees.unflatten(trees.flatten(variables.params) | others))

    def _load_pretrained(self, variables: Variables, source: Any) -> Variables:
        assert self._base.load_pretrained
        loaded = self._base.load_pretrained(
            variables._replace(params=bare(variables.params)), source
        )
        params = trees.flatten(variables.params) | trees.flatten(loaded.params)
        return loaded._replace(params=trees.unflatten(params))
