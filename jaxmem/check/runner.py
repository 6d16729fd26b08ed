"""Runs each check in a process of its own, so that a crash, a kill or a hang hides no other.

An allocator's peak cannot be reset either, and only one process at a time may hold a TPU.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import logging
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmem.check import catalog
from jaxmem.check.outcome import Outcome
from jaxmem.check.team import Team
from jaxmem.errors import UserError

_CHILD = ("-m", "jaxmem.check.child")
_ERROR_LINE = re.compile(r"(error|\S*(Error|Exception)):|F\d{4} ")
"""Starts the line of a user's mistake, of an exception, or of a fatal error in XLA."""
_DRIVER_ADVICE = (
    "If nvidia-smi does not list an NVIDIA GPU, its driver is missing or broken. "
    "To check the CPU instead, give --fake_devices 4."
)
_SHOWN_LINES = 30
_SECONDS_TO_DIE = 10
_MOST_AT_ONCE = 4
_HOST_BYTES_EACH = 4 * 2**30
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Runner:
    """Starts checks. All hosts call its methods together. The attributes are the flags."""

    team: Team
    fake_devices: int | None
    workdir: str | None
    time_limit: int
    _children: list[subprocess.Popen[bytes]] = dataclasses.field(default_factory=list)

    def hardware(self) -> Outcome:
        """Returns the description of the devices, or raises if they cannot be started."""
        outcome = self._run(catalog.HARDWARE)
        if outcome.error:
            advice = "" if self.fake_devices else f"\n{_DRIVER_ADVICE}"
            raise UserError(f"The devices cannot be used. {outcome.error}{advice}")
        return outcome

    def run(self, names: Sequence[str], hardware: Mapping[str, Any]) -> dict[str, Outcome]:
        """Returns each check's outcome.

        Those that time nothing spend their time compiling, so several may run at once. One that
        fails then is run again alone, because sharing the device may have been the cause.
        """
        untimed = [name for name in names if not catalog.CHECKS[name].is_timed]
        at_once = min(len(untimed), _most_at_once(hardware))
        outcomes = self._together(untimed, at_once) if at_once > 1 else {}
        for name in names:
            earlier = outcomes.get(name)
            if earlier and earlier.status != "failed":
                continue
            outcomes[name] = self._announced(name)
            if earlier and outcomes[name].status != "failed":
                outcomes[name].notes.append(
                    f"It first failed while other checks ran. {earlier.reason}"
                )
        return {name: outcomes[name] for name in names}

    def _together(self, names: Sequence[str], at_once: int) -> dict[str, Outcome]:
        pool = concurrent.futures.ThreadPoolExecutor(at_once)
        try:
            return dict(zip(names, pool.map(self._announced, names), strict=True))
        finally:  # Only this thread hears of a signal.
            pool.shutdown(wait=False, cancel_futures=True)
            for child in self._children:
                child.kill()

    def _announced(self, name: str) -> Outcome:
        _log.info("%s ...", name)
        outcome = self._run(name)
        _log.info("%s %s, in %.0f s.", name, outcome.status, outcome.seconds)
        return outcome

    def _run(self, name: str) -> Outcome:
        """Returns the outcome of a check: the first host's that failed, or else process 0's."""
        with self._shared_folder() as folder:
            flags = [f"--folder={folder}", *self.team.flags()]
            began = time.monotonic()
            own = self._in_child(name, flags)
            own.seconds = time.monotonic() - began
            everyones = self.team.exchange(dataclasses.asdict(own))
        outcomes = [Outcome.from_dict(fields) for fields in everyones]
        failed = [rank for rank, outcome in enumerate(outcomes) if outcome.status == "failed"]
        if not failed:
            return outcomes[0]
        # The host that stopped first is the cause: the others have only waited for it.
        first = min(failed, key=lambda rank: outcomes[rank].seconds)
        if self.team.size > 1:
            outcomes[first].notes.append(f"This is what process {first} found.")
        return outcomes[first]

    @contextlib.contextmanager
    def _shared_folder(self) -> Iterator[str]:
        """Gives all hosts the path of an empty folder, which process 0 makes and removes."""
        with contextlib.ExitStack() as stack:
            folder = refusal = ""
            if self.team.leads:
                try:
                    folder = stack.enter_context(_temporary_folder(self.workdir))
                except OSError as error:
                    refusal = (
                        f"Cannot write in {self.workdir or 'a temporary folder'}: "
                        f"{error.strerror}. Give an existing folder as --workdir."
                    )
            (folder, refusal), *_ = self.team.exchange([folder, refusal])
            if refusal:
                raise UserError(refusal)
            yield folder

    def _in_child(self, name: str, flags: list[str]) -> Outcome:
        with _temporary_folder(None) as folder:
            result = Path(folder, "result.json")
            log = Path(folder, "log.txt")
            command = [sys.executable, *_CHILD, name, *flags, f"--result={result}"]
            command.append(f"--time_limit={self.time_limit}")
            if self.fake_devices:
                command.append(f"--fake_devices={self.fake_devices}")
            status = self._wait_for(command, log)
            if status == 0 and result.exists():
                return Outcome.from_dict(json.loads(result.read_text()))
            lines = log.read_text(errors="replace").splitlines()
        if name != catalog.HARDWARE:  # Its failure is the user's to mend, and the reason will do.
            for line in lines[-_SHOWN_LINES:]:
                print(f"  | {line}", file=sys.stderr)
        return Outcome(error=self._why(status, lines))

    def _wait_for(self, command: list[str], log: Path) -> int | None:
        """Returns the command's exit status, or None if it ran out of time."""
        with log.open("w") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.team.environment(),
            )
        self._children.append(child)
        try:
            return child.wait(self.time_limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
                child.wait(_SECONDS_TO_DIE)

    def _why(self, status: int | None, lines: list[str]) -> str:
        if status is None:
            return f"It did not end within the --time_limit of {self.time_limit} s."
        errors = [line.removeprefix("error: ")[:1000] for line in lines if _ERROR_LINE.match(line)]
        if status == -signal.SIGKILL:
            return "Its process was killed, which usually means that the host ran out of memory."
        if status < 0:
            return " ".join([f"Its process crashed ({signal.strsignal(-status)}).", *errors[-1:]])
        return errors[-1] if errors else f"Its process ended with status {status} and no result."


def _most_at_once(hardware: Mapping[str, Any]) -> int:
    """Processes can share a CPU or one GPU. Collectives of several GPUs could block each other."""
    is_one_gpu = hardware["platform"] == "gpu" and hardware["devices"] == 1
    can_share = hardware["platform"] == "cpu" or is_one_gpu
    if hardware["processes"] > 1 or not can_share:
        return 1
    return min(_MOST_AT_ONCE, hardware["cores"], hardware["host_bytes"] // _HOST_BYTES_EACH)


def _temporary_folder(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    inside = Path(parent).expanduser().absolute() if parent else None
    return tempfile.TemporaryDirectory("", "jaxmem-check-", inside, ignore_cleanup_errors=True)
