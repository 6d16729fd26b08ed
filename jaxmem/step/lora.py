"""LoRA (arXiv 2106.09685), for any trainer: its functions see kernel + alpha / rank · a @ b.

The adapters are parameters beside their kernel. A layered kernel gets its sum in `Context.gather`,
so that only one layer's sum and one layer's full gradient exist at a time.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import engine_value, has_own_lora
from jaxmem.errors import UserError
from jaxmem.step.rules import matches
from jaxmem.trainer import Clock, Context, Trainer, Variables


def is_wanted(config: ConfigDict) -> bool:
    """Whether the config asks the engine for adapters."""
    return bool((engine_value(config, "lora") or {}).get("rank"))


def _scale(lora: Any) -> float:
    return (lora["alpha"] or lora["rank"]) / lora["rank"]


def _adapters(kernel: str) -> tuple[str, str]:
    return kernel.removesuffix("kernel") + "lora_a", kernel.removesuffix("kernel") + "lora_b"


def _adapted(params: Mapping[str, Any]) -> list[str]:
    return [name for name in params if name.endswith("kernel") and _adapters(name)[0] in params]


def _joined(params: trees.Tree, join: Callable[[str, Any, Any, Any], Any]) -> trees.Tree:
    """Replaces each kernel and its adapters by `join(name, kernel, a, b)`."""
    flat = trees.flatten(params)
    for name in _adapted(flat):
        flat[name] = join(name, flat[name], *map(flat.pop, _adapters(name)))
    return trees.unflatten(flat)


def merged(variables: Variables, config: Mapping[str, Any]) -> Variables:
    """Returns a run's NumPy variables as they would be without adapters and `frozen_dtype`."""

    def join(name: str, kernel: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return kernel + (_scale(config["lora"]) * a @ b).reshape(kernel.shape)

    if config.get("frozen_dtype") == "bfloat16":
        variables = jax.tree.map(
            lambda x: x.astype("f4") if x.dtype == "bfloat16" else x, variables
        )
    if "lora" in config and not has_own_lora(config) and config["lora"]["rank"]:
        return variables._replace(params=_joined(variables.params, join))
    return variables


def silenced(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the zeros that switch off the adapters among these flat parameters."""
    return {b: params[b] * 0 for _, b in map(_adapters, _adapted(params))}


@jax.custom_jvp
def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Is hidden from `memory.remat`, which would keep a matmul's result: a whole kernel."""
    return a @ b


_product.defjvps(lambda da, _, a, b: da @ b, lambda db, _, a, b: a @ db)


class _Pending(NamedTuple):
    kernel: Any
    a: Any
    b: Any


class Adaptation:
    """The adapters that a config asks for.

    Attributes:
        trainer: The one given, with the adapters among its parameters.
        eligible: Whether each parameter, or each of its layers, may be trained.
    """

    def __init__(self, trainer: Trainer, config: ConfigDict) -> None:
        self._base, self._rank, self._scale = trainer, config.lora.rank, _scale(config.lora)
        params = trees.flatten(jax.eval_shape(trainer.init, jax.random.key(0)).params)
        if config.lora.whole is None:
            whole = {name: np.bool(re.fullmatch(trainer.heads, name)) for name in params}
        else:
            whole = self._select("whole", config.lora.whole, params, "parameter")
        self._sides = {name: sides for name in params if (sides := self._matrix(name, params))}
        if not self._sides:
            raise UserError("lora.rank needs dense layers, but no parameter is such a kernel.")
        dense = {name: params[name] for name in self._sides}
        targets = self._select("targets", config.lora.targets or ".*", dense, "dense kernel")
        targets = {name: x & ~whole[name] for name, x in targets.items()}
        self._sides = {name: sides for name, sides in self._sides.items() if targets[name].any()}
        self.eligible = dict(whole)
        for name in self._sides:
            layers = targets[name].reshape(-1, 1, 1) if targets[name].ndim else targets[name]
            self.eligible |= dict.fromkeys(_adapters(name), layers)
        self.trainer = dataclasses.replace(
            trainer,
            init=self._init,
            forward=self._seeing_sums(trainer.forward),
            loss=self._seeing_sums(trainer.loss),
            predict={name: self._seeing_sums(f) for name, f in trainer.predict.items()},
            stacked=self._with_adapters(trainer.stacked),
            layered=self._with_adapters(trainer.layered),
            after_update=trainer.after_update and self._after_update,
            load_pretrained=trainer.load_pretrained and self._load_pretrained,
            without_init="LoRA adapts random weights",
        )

    def _select(
        self, key: str, regexes: Any, params: Mapping[str, Any], what: str
    ) -> dict[str, Any]:
        """A regex matches one or more whole parts of a name, such as `query` or `img/.*`."""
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

    def _matrix(self, name: str, params: Mapping[str, Any]) -> tuple[int, ...] | None:
        """Returns any depth, then the inputs and outputs, of a dense or a 1×1 layer's kernel.

        The outputs have as many axes as the bias: two, where they are split into heads.
        """
        stacked = bool(re.fullmatch(self._base.stacked, name))
        depth, shape = params[name].shape[:stacked], params[name].shape[stacked:]
        if name.rpartition("/")[2] != "kernel" or not (len(shape) in (2, 3) or shape[:2] == (1, 1)):
            return None
        bias = params.get(name.removesuffix("kernel") + "bias")
        outputs = 1 if bias is None else bias.ndim - stacked
        return *depth, math.prod(shape[:-outputs]), math.prod(shape[-outputs:])

    def _with_adapters(self, regex: str) -> str:
        names = (x for name in self._sides if re.fullmatch(regex, name) for x in _adapters(name))
        return "|".join([regex, *(re.escape(x) for x in names if not re.fullmatch(regex, x))])

    def _init(self, key: jax.Array) -> Variables:
        """Starts `a` as PyTorch starts a linear layer, and `b` at zero."""
        variables = self._base.init(key)
        params, sides = trees.flatten(variables.params), sorted(self._sides.items())
        shapes = [(*depth, inputs, self._rank) for _, (*depth, inputs, _) in sides]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        draws = jax.random.uniform(jax.random.fold_in(key, 2**31), (ends[-1],), minval=-1)
        for (name, (*depth, inputs, outputs)), draw in zip(
            sides, jnp.split(draws, ends[:-1]), strict=True
        ):
            a, b = _adapters(name)
            params[a] = draw.reshape(*depth, inputs, self._rank) / math.sqrt(inputs)
            params[b] = jnp.zeros((*depth, self._rank, outputs))
        return variables._replace(params=trees.unflatten(params))

    def _sum(self, kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return kernel + _product(self._scale * a, b).reshape(kernel.shape)

    def _seeing_sums(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that takes the variables first and the context last."""

        def join(name: str, *parts: Any) -> Any:
            return (_Pending if re.fullmatch(self._base.layered, name) else self._sum)(*parts)

        def is_pending(x: Any) -> bool:
            return isinstance(x, _Pending)

        def wrapped(variables: Variables, *rest: Any) -> Any:
            ctx: Context = rest[-1]

            def gather(tree: trees.Tree) -> trees.Tree:
                whole = ctx.gather(tree) if ctx.gather else tree
                return jax.tree.map(
                    lambda x: self._sum(*x) if is_pending(x) else x, whole, is_leaf=is_pending
                )

            params = _joined(variables.params, join)
            own = dataclasses.replace(ctx, gather=gather)
            return function(variables._replace(params=params), *rest[:-1], own)

        return wrapped

    def _after_update(self, variables: Variables, clock: Clock) -> Variables:
        """An average of the weights follows the sums. What it does to them is not kept."""
        assert self._base.after_update
        sums = _joined(variables.params, lambda _, *parts: self._sum(*parts))
        new = self._base.after_update(variables._replace(params=sums), clock)
        others = {k: x for k, x in trees.flatten(new.params).items() if k not in self._sides}
        return new._replace(params=trees.unflatten(trees.flatten(variables.params) | others))

    def _load_pretrained(self, variables: Variables, source: Any) -> Variables:
        assert self._base.load_pretrained
        bare = _joined(variables.params, lambda _, kernel, *adapters: kernel)
        loaded = self._base.load_pretrained(variables._replace(params=bare), source)
        params = trees.flatten(variables.params) | trees.flatten(loaded.params)
        return loaded._replace(params=trees.unflatten(params))
