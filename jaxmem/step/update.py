"""The end of a step: from the optimizer's results to the next state and the metrics."""

import jax
from jax.sharding import NamedSharding

from jaxmem import trees
from jaxmem.step import ema, loss_scale
from jaxmem.step.gradients import Differentiator, Gradients
from jaxmem.step.optim import Flat, Moments, Optimizer
from jaxmem.step.sharding import Placement
from jaxmem.step.state import Controls, Metrics, TrainState, if_finite
from jaxmem.trainer import Variables


class Updater:
    """What both forms of the step do once they have the gradients.

    Attributes:
        optimizer: Updates the parameters.
    """

    def __init__(
        self,
        differentiator: Differentiator,
        optimizer: Optimizer,
        placement: Placement,
        ema_decay: float,
    ) -> None:
        self.optimizer = optimizer
        self._trainer = differentiator.trainer
        self._gradient_specs = differentiator.gradient_specs
        self._placement = placement
        self._ema_decay = ema_decay

    def keep_split(self, params: Flat) -> Flat:
        """With `memory.sharding=optimizer`, has each device compute only its part of new `params`.

        The compiler would otherwise gather the optimizer's state, and not just the results.
        """
        if self._placement.mode != "optimizer":
            return params
        mesh = self._placement.mesh
        split = {name: NamedSharding(mesh, self._gradient_specs[name]) for name in params}
        return jax.lax.with_sharding_constraint(params, split)

    def conclude(
        self,
        state: TrainState,
        params: Flat,
        moments: Moments,
        gradients: Gradients,
        norm: jax.Array,
        controls: Controls,
    ) -> tuple[TrainState, Metrics]:
        """Returns the next state and the metrics. A step that is not finite changes nothing.

        Args:
            state: Before the step.
            params: The parameters that the optimizer has changed.
            moments: The optimizer's new state.
            gradients: With the trainer's new state and its metrics.
            norm: That of the gradients.
            controls: Those of this step.
        """
        old = state.variables
        new = Variables(
            trees.replace(old.params, params), trees.replace(old.state, gradients.state), old.frozen
        )
        if self._trainer.after_update:
            new = self._trainer.after_update(new, controls.clock)
        averages = ema.update(state.ema, new.params, self._ema_decay)
        loss = gradients.metrics["training_loss"]
        state = if_finite(loss, norm, TrainState(new, moments, averages, state.loss_scale), state)
        metrics = self._trainer.finish_metrics(gradients.metrics) | {"l2_grads": norm}
        if not state.loss_scale:
            return state, metrics
        scaling, scaling_metrics = loss_scale.adjusted(state.loss_scale, loss, norm)
        return state._replace(loss_scale=scaling), metrics | scaling_metrics
