"""A logit bias for a SigLIP model that was trained with the softmax loss, which learns none.

`transformers` reads sigmoid(logit + bias) as the probability that an image and a text match.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxmem.config import plain
from jaxmem.trainer import Variables

from . import model_init

_log = logging.getLogger(__name__)
_NEEDED = ("training_loss", "positive_logit", "temperature")
_UNLIKELY = -3.0
"""The logit of a probability of 5%."""


def with_bias(
    config: ConfigDict, variables: Variables, logged: Sequence[Mapping[str, float]]
) -> Variables:
    """Returns the variables with a `b`. `logged` holds the run's metrics, nearest step first."""
    if config.model.form != "siglip" or "b" in variables.params:
        return variables
    return _with_chosen(variables, logged, model_init.starting_bias(plain(config)["model_init"]))


def restored(
    config: ConfigDict, variables: Variables, logged: Sequence[Mapping[str, float]]
) -> Variables:
    """Like `with_bias`, for a layout that needs no bias. Only a model that had one gets one."""
    if "b" in variables.params:
        return variables
    earlier = model_init.starting_bias(plain(config)["model_init"])
    return variables if earlier is None else _with_chosen(variables, logged, earlier)


def _with_chosen(
    variables: Variables, logged: Sequence[Mapping[str, float]], earlier: float | None
) -> Variables:
    temperature = math.exp(variables.params["t"][0])
    line = next((x for x in logged if all(x.get(key) is not None for key in _NEEDED)), None)
    if line:
        positive = line["positive_logit"] * temperature / line["temperature"]
        own_loss = line.get("loss/contrastive", line["training_loss"])  # Without a teacher's term.
        bias = choose(earlier, positive, own_loss)
    else:  # Nothing is known of the logits, but that none is above the temperature.
        bias = -temperature if earlier is None else earlier
    _log.info("The softmax loss learns no bias, so the export's is set to %.3g.", bias)
    return variables._replace(params=variables.params | {"b": np.full(1, bias, np.float32)})


def choose(earlier: float | None, positive: float, loss: float) -> float:
    """Returns the bias that the run started from while it still suits the logits, or else a fit.

    The softmax loss does not notice when all logits move together, so training may move them.

    Args:
        earlier: The bias of `model_init`, if it has one.
        positive: The mean logit of a batch's true pairs.
        loss: The softmax loss of that batch.
    """
    fit = fitted(positive, loss)
    if earlier is None or earlier > fit:  # It would make wrong pairs likely.
        return fit
    tells_pairs_apart = loss < math.log(2)
    if tells_pairs_apart and positive + earlier < _UNLIKELY:
        return fit
    return earlier


def fitted(positive: float, loss: float) -> float:
    """Returns the bias with the lowest sigmoid loss, for a row of logits with this softmax loss.

    Let P be exp(logit) of the true pair, N the sum of that over the others, and u = exp(bias).
    While each wrong pair is unlikely, the gradient is zero at N u = 1 / (1 + P u).
    """
    hit = math.exp(-loss)  # P / (P + N)
    miss = max(1 - hit, 1e-7)  # A float32 loss tells no less.
    log_total = positive + loss  # Of P + N.
    return math.log(2 / (miss + math.sqrt(miss**2 + 4 * hit * miss))) - log_total
