"""Configs in big_vision's manner: Python files that return a `ConfigDict`."""

from jaxmem.config.defaults import base_config
from jaxmem.config.load import load_config
from jaxmem.config.values import parse_arg

__all__ = ["base_config", "load_config", "parse_arg"]
