"""What the engine knows of a teacher: weights that only training needs.

A trainer with a teacher has the config keys in `KEYS`, keeps its weights as `frozen["teacher"]`,
and reads them in `Trainer.load_teacher`. Checkpoints hold them, but nothing made from one does.
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.trainer import Variables

KEYS = ("teacher", "teacher_config")
"""The source of its weights, and what the run has recorded of that model."""


def is_in(config: Mapping[str, Any] | ConfigDict) -> bool:
    """Whether a run's complete config has a teacher."""
    return bool(config.get("teacher_config"))


def without(variables: Variables, config: Mapping[str, Any] | ConfigDict) -> Variables:
    """Returns a run's variables without its teacher's, if it has one."""
    if not is_in(config):
        return variables
    return variables._replace(frozen={k: x for k, x in variables.frozen.items() if k != "teacher"})
