"""Mixes a run's weights with those that it started from (WiSE-FT, arXiv 2109.01903)."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.step import lora
from jaxmem.step.initial import host_variables
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import Variables
from jaxmem.workdir import signature

_log = logging.getLogger(__name__)


def blended(workdir: epath.Path, config: ConfigDict, trained: Variables, share: float) -> Variables:
    """Returns start + share · (trained - start), for each array that `model_init` gave.

    The others have no start worth mixing in, so they stay as they were trained. LoRA's adapters
    stay apart from their kernels, and change those by `share` times as much.

    Args:
        workdir: The run's folder.
        config: The run's, with paths that hold here.
        trained: The NumPy variables of a checkpoint.
        share: From 0 to 1.
    """
    _check_run(config)
    has_adapters = lora.is_wanted(config)
    bare = trained._replace(params=lora.bare(trained.params)) if has_adapters else trained
    start = _start(config, bare)
    _check_unchanged(workdir, config, start)

    def mixed(end: np.ndarray, begin: np.ndarray | None) -> np.ndarray:
        if begin is None or not jnp.issubdtype(end.dtype, jnp.floating):
            return end
        return (begin + share * (end.astype(np.float32) - begin)).astype(end.dtype)

    result = jax.tree.map(mixed, bare, start)
    new = [name for name, x in trees.flatten(start.params).items() if x is None]
    if new:
        listed = ", ".join(new[:4]) + (", ..." if len(new) > 4 else "")
        _log.warning("model_init does not give %s, so those stay as they were trained.", listed)
    params = trees.flatten(trained.params) | trees.flatten(result.params)
    if has_adapters:
        params |= lora.weakened(params, share, except_for=new)
    return result._replace(params=trees.unflatten(params))


def _check_run(config: ConfigDict) -> None:
    if not config.get("model_init"):
        raise UserError("--blend needs weights to go back to, but this run had no model_init.")
    if config.trainer.startswith(plugins.UNTRUSTED):
        raise UserError(
            "--blend reads model_init with the run's own trainer, and a workdir may not run "
            f"code. If you trust it, add --trainer {config.trainer.removeprefix(plugins.UNTRUSTED)}"
        )


def _start(config: ConfigDict, like: Variables) -> Variables:
    """Reads `model_init` as the run did. What it does not give is None."""
    source = plain(config.model_init)
    load = build_trainer(config).load_pretrained
    if not load:
        raise UserError(f"--blend needs model_init, which {config.trainer} cannot load.")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    logging.disable(logging.WARNING)  # Those are about the training, which is over.
    try:
        return host_variables(shapes, lambda: load(shapes, source))
    except UserError as error:
        raise UserError(
            f"--blend needs the weights that the run started from. Put them back at {source}, "
            f"or export without it. {error}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def _check_unchanged(workdir: epath.Path, config: ConfigDict, start: Variables) -> None:
    source = plain(config.model_init)
    recorded = signature.read(workdir)
    if recorded is None:
        _log.warning("The run has no record of its start, so %s is taken to be unchanged.", source)
        return
    changed = signature.changed(recorded, signature.of(start))
    if changed:
        raise UserError(
            f"{source} has changed since the run started from it, for one in {changed[0]}. "
            "Put the earlier weights back there, or export without --blend."
        )
