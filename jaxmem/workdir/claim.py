"""Claims the folder of a run, for all hosts together."""

import contextlib
import fcntl
import logging
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from etils import epath

from jaxmem.errors import RunFailed, UserError
from jaxmem.runtime import hosts
from jaxmem.workdir.runs import CONFIG, in_bucket, locate, read_origin, stored_config
from jaxmem.workdir.storage_faults import brief, names_in, reported, vanished

_NFS_CACHE_SECONDS = 65
_OURS = {"": r"(metrics|starts)\.jsonl", "checkpoints": r"[^.].*", "pictures": r".*-\d{7}\.png"}
"""What a run replaces or removes, by folder. It writes none of these before its config.json."""


def fresh_name(config_spec: str) -> str:
    """Returns a folder under runs/ that no other run has."""
    name = Path(config_spec.partition(".py:")[0]).name.removesuffix(".py")
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextlib.contextmanager
def prepare(path: str) -> Iterator[epath.Path]:
    """Gives a folder that no other run is using. One made for a run that never starts is removed.

    All hosts call it together.
    """
    token = secrets.randbits(31) + 1
    with contextlib.ExitStack() as stack:
        try:
            if hosts.leads():
                with reported(f"use the workdir {path}"):
                    _claim(locate(path), path, token, stack)
        except (UserError, RunFailed):
            hosts.leaders_value(0)  # The others wait for the token, and 0 tells them to give up.
            raise
        token = hosts.leaders_value(token)
        if not token:
            raise UserError(f"Process 0 cannot use the workdir {path}, and says why.")
        workdir = locate(path)  # Only now, or NFS would remember that it does not exist.
        probe = workdir / f".probe-{token}"
        _await(probe, path)
        hosts.everyone(token)  # The probe stays until all have seen it.
        if hosts.leads():
            probe.unlink(missing_ok=True)
        with watching(workdir):
            yield workdir


def confirm(workdir: epath.Path, token: str) -> None:
    """Raises unless the workdir is still that of the run to which `write_config` gave `token`."""
    if CONFIG not in names_in(workdir):
        raise vanished(workdir)
    if read_origin(workdir).token not in (token, ""):
        raise RunFailed(
            f"Another run has started in {workdir}, so this one stops. Give each its own --workdir."
        )


@contextlib.contextmanager
def watching(workdir: epath.Path) -> Iterator[None]:
    """Meanwhile, a workdir that vanishes or cannot be written gives one line, wherever it shows."""
    marks = {CONFIG, ".lock"} & set(names_in(workdir))
    try:
        yield
    except Exception as error:
        if marks and marks.isdisjoint(names_in(workdir)):
            raise vanished(workdir) from error
        if isinstance(error, OSError) and str(error.filename).startswith(f"{workdir}/"):
            if isinstance(error, FileNotFoundError) and CONFIG not in names_in(workdir):
                raise vanished(workdir) from error
            raise RunFailed(
                f"Cannot use {error.filename}: {brief(error)}. The checkpoints are whole. "
                "Mend that, and give the same command again."
            ) from error
        raise


def _await(probe: epath.Path, path: str) -> None:
    """Waits until this host sees the file that the leading one has written."""
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while not probe.exists():
        if hosts.leads():  # It has just written the probe itself.
            raise vanished(probe.parent)
        if time.monotonic() > deadline:
            raise UserError(f"All hosts must see the same {path}. Give a shared --workdir.")
        time.sleep(1)


def _claim(workdir: epath.Path, path: str, token: int, stack: contextlib.ExitStack) -> None:
    """Makes and locks the workdir, and writes a probe for the other hosts to look for."""

    def remove_if_unused() -> None:
        own = {".lock", f".probe-{token}", "checkpoints"}
        if set(names_in(workdir)) <= own and not names_in(workdir / "checkpoints"):
            workdir.rmtree(missing_ok=True)

    try:
        existed = names_in(workdir) or workdir.exists()
        _refuse_foreign(workdir)
        workdir.mkdir(parents=True, exist_ok=True)
        if not in_bucket(workdir):
            lock_file = stack.enter_context(Path(workdir, ".lock").open("a"))  # noqa: SIM115
            _lock(lock_file, path)
        if not existed:
            stack.callback(remove_if_unused)
        (workdir / f".probe-{token}").write_text("")
    except OSError as error:
        raise UserError(
            f"Cannot write to the workdir {path}: {brief(error)}. "
            "Mend that, or give another --workdir."
        ) from error


def _refuse_foreign(workdir: epath.Path) -> None:
    """Refuses a folder in which a run could overwrite the files of another program."""
    if CONFIG not in names_in(workdir):
        found = [
            workdir / folder / name
            for folder, pattern in _OURS.items()
            for name in names_in(workdir / folder)
            if re.fullmatch(pattern, name)
        ]
    else:  # Other programs' configs have a "trainer" too.
        found = [] if "ckpt_keep_last" in stored_config(workdir) else [workdir / CONFIG]
    if found:
        raise UserError(
            f"{found[0]} is not from a jaxmem run in this folder, and could be overwritten. "
            "Move it away, or give another --workdir."
        )


def _lock(file: IO[str], path: str) -> None:
    """Keeps other runs out. The system lifts the lock however the process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"The workdir {path} is in use by another run. Stop that, or give another --workdir."
        ) from None
    except OSError:
        logging.getLogger(__name__).warning("%s has no locks to keep a second run out.", path)
