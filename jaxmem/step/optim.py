"""big_vision's update: −schedule · (lr · transform(clip(gradient)) + wd · parameter)."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from jaxmem.config.defaults import engine_value
from jaxmem.config.durations import Timescale
from jaxmem.config.keys import Number
from jaxmem.config.values import checked, plain
from jaxmem.errors import UserError
from jaxmem.step import layer_decay, schedules, transforms
from jaxmem.step.rules import first_matches

Flat = dict[str, jax.Array]
"""Arrays by their joined names, such as `img/embedding/kernel`."""
Moments = dict[str, Any]
"""The optimizer's state: an Optax state for each group of parameters."""
UNSTACKED = "plain"
"""The group of the parameters that have no depth axis. Checkpoints hold it under this name."""
_log = logging.getLogger(__name__)


class Optimizer:
    """Updates a flat dict of parameters. They must be whole, since norms of shards would be wrong.

    A rule, a factor or a flag of a parameter is one number, or an array with one for each layer.

    Attributes:
        trained: The names of the parameters that have a layer which is not frozen.
        groups: Those names by their depth. Each group has its own entry of the state.
    """

    def __init__(
        self,
        config: ConfigDict,
        params: Flat,
        stacked: str,
        trainable: Mapping[str, np.ndarray | np.bool] | None = None,
    ) -> None:
        """`trainable` may rule out parameters or layers, beyond those that `schedule` freezes."""
        self._schedules, self._rule = _schedules(config, params, stacked)
        self._wd_schedule = plain(config.wd_schedule)
        schedules.check(self._wd_schedule, "wd_schedule")
        rule_trains = np.array([options is not None for options in self._schedules])
        trainable = trainable or {}
        self._trains = {k: rule_trains[self._rule[k]] & trainable.get(k, True) for k in params}
        self.trained = [name for name in params if self._trains[name].any()]
        if not self.trained:
            raise UserError("schedule freezes every parameter. Give one rule a dict, not None.")

        self._lr, self._wd = _base_rates(config, params, stacked)
        self._clip = config.grad_clip_norm
        self._transform = transforms.make(config.optax_name, plain(config.optax))
        # The transform is mapped over depth, so that rules by rank or norm see single layers.
        self.groups: dict[str, list[str]] = {}
        for name in self.trained:
            group = f"depth{params[name].shape[0]}" if re.fullmatch(stacked, name) else UNSTACKED
            self.groups.setdefault(group, []).append(name)

    @property
    def rate_count(self) -> int:
        """The length of the vector that `rates` makes and `update` takes."""
        return len(self._schedules) + 1

    def rates(self, scale: Timescale) -> Callable[[int], np.ndarray]:
        """Returns a host function from the step to each schedule's value, then `wd_schedule`'s."""
        every = [{"mult": 0} if x is None else x for x in (*self._schedules, self._wd_schedule)]
        functions = [schedules.make(options, scale) for options in every]
        return lambda step: np.array([f(step) for f in functions], np.float32)

    def learning_rate(self, rates: np.ndarray) -> float:
        """Returns the highest rate that any parameter gets."""
        return max(float(np.max(self._lr[k] * rates[self._rule[k]])) for k in self.trained)

    def first_layer(self, name: str) -> int:
        """Returns the lowest layer of a parameter that is trained."""
        return int(np.argmax(self._trains[name]))

    def init(self, params: Flat) -> Moments:
        """Returns the state by group. In each but `UNSTACKED`, the first axis is depth."""
        return {
            group: self.init_group(group, {name: params[name] for name in names})
            for group, names in self.groups.items()
        }

    def init_group(self, group: str, params: Flat) -> Any:
        """Returns the state for some of a group's parameters, or for some of their layers."""
        return _over_depth(self._transform.init, group)(_in_float32(params))

    def norm(self, gradients: Flat) -> jax.Array:
        """Returns the norm that clipping looks at."""
        return optax.tree.norm({k: _where(self._trains[k], x) for k, x in gradients.items()})

    def update(
        self, gradients: Flat, state: Moments, params: Flat, rates: jax.Array
    ) -> tuple[Flat, Moments, jax.Array]:
        """Returns the new trained parameters, the new state, and the norm before clipping."""
        norm = self.norm(gradients)
        new_params: Flat = {}
        new_state: Moments = {}
        for group, names in self.groups.items():
            own = {name: params[name] for name in names}
            own, new_state[group] = self.update_group(
                group, gradients, state[group], own, rates, norm
            )
            new_params |= own
        return new_params, new_state, norm

    def update_group(
        self,
        group: str,
        gradients: Flat,
        state: Any,
        params: Flat,
        rates: jax.Array,
        norm: jax.Array,
        layer: jax.Array | None = None,
    ) -> tuple[Flat, Any]:
        """Updates some of a group's parameters. With a `layer`, the arrays hold only that one."""

        def of_layer(by_layer: np.ndarray) -> np.ndarray | jax.Array:
            if layer is None or not np.ndim(by_layer):
                return by_layer
            return jnp.asarray(by_layer)[layer][None]

        shrink = self._clip / jnp.maximum(norm, self._clip) if self._clip else 1.0
        clipped = {k: shrink * _where(of_layer(self._trains[k]), gradients[k]) for k in params}
        directions, state = _over_depth(self._transform.update, group)(
            clipped, state, _in_float32(params)
        )
        new = {}
        for name, x in params.items():
            change = jnp.float32(of_layer(self._lr[name])) * directions[name].astype(jnp.float32)
            if self._wd[name].any():
                change += jnp.float32(of_layer(self._wd[name])) * rates[-1] * x
            trains = of_layer(self._trains[name])
            change = _where(trains, rates[of_layer(self._rule[name])] * change)
            new[name] = (x - change).astype(x.dtype)
        return new, state


def _schedules(
    config: ConfigDict, params: Flat, stacked: str
) -> tuple[list[Mapping[str, Any] | None], dict[str, np.ndarray]]:
    """Returns the options of each rule of `config.schedule`, and each parameter's rule."""
    schedule = plain(config.schedule) or {}
    rules = schedule if isinstance(schedule, list | tuple) else [(".*", schedule)]
    chosen = first_matches("schedule", rules, params, stacked, freezing=[None])
    for _, options in rules:
        if options is not None:
            schedules.check(options, "schedule")
    missed = [name for name in params if (chosen[name] < 0).any()]
    if missed:
        raise UserError(
            f"No rule of schedule matches {', '.join(missed[:3])}. "
            "End it with ('.*', dict(...)) to train the rest, or ('.*', None) to freeze it."
        )
    return [options for _, options in rules], chosen


def _base_rates(
    config: ConfigDict, params: Flat, stacked: str
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns each parameter's learning rate and weight decay, before any schedule."""

    def factors(key: str, rules: Any, default: float, freezing: list[int]) -> dict[str, np.ndarray]:
        chosen = first_matches(key, rules, params, stacked, freezing)
        values = [checked(key, value, Number(1.0)) for _, value in rules]
        table = np.array([*values, default])  # No rule is -1, which is the last.
        return {name: table[rule] for name, rule in chosen.items()}

    is_adamw = config.wd_mode == "adamw"
    if not is_adamw and config.wd > 0.01:
        _log.warning(
            "wd=%g is not multiplied by lr here. For PyTorch's meaning set wd_mode=adamw, "
            "or wd=%g.",
            config.wd,
            config.wd * config.lr,
        )
    lr_mults = factors("lr_mults", config.lr_mults, default=1.0, freezing=[0])
    wd_mults = factors("wd_mults", config.wd_mults if config.wd else (), default=0.0, freezing=[])
    decay = engine_value(config, "lr_layer_decay")
    by_layer = layer_decay.factors(1 if decay is None else decay, params, stacked)
    lr = {name: config.lr * lr_mults[name] * by_layer[name] for name in params}
    wd = {name: config.wd * wd_mults[name] for name in params}
    if is_adamw:
        wd = {name: wd[name] * lr[name] for name in params}
    return lr, wd


def _where(trains: np.ndarray | jax.Array, x: jax.Array) -> jax.Array:
    """Zeroes the frozen layers. A parameter whose layers are all alike has a single flag."""
    return jnp.where(trains, x, 0) if np.ndim(trains) else x


def _in_float32(params: Flat) -> Flat:
    """Moments in a narrower type would not decay: in bfloat16, 0.999 x is x."""
    return {name: x.astype(jnp.float32) for name, x in params.items()}


def _over_depth(function: Callable[..., Any], group: str) -> Callable[..., Any]:
    return function if group == UNSTACKED else jax.vmap(function)
