"""Configs in big_vision's manner, and the forms in which a trainer declares its keys."""

from jaxmem.config import limits
from jaxmem.config.defaults import base_config
from jaxmem.config.keys import Lever, Number, choice, size
from jaxmem.config.levers import LOSS_LEVERS
from jaxmem.config.load import completed, load_config
from jaxmem.config.values import checked, parse_arg, plain

__all__ = [
    "LOSS_LEVERS",
    "Lever",
    "Number",
    "base_config",
    "checked",
    "choice",
    "completed",
    "limits",
    "load_config",
    "parse_arg",
    "plain",
    "size",
]
