"""A local folder for the logs, because a bucket cannot append to a file."""

import tempfile
import time
from pathlib import Path

from etils import epath

from jaxmem.runtime import hosts
from jaxmem.workdir.runs import in_bucket
from jaxmem.workdir.storage_faults import names_in, reported

_SECONDS_BETWEEN_UPLOADS = 60


class Staging:
    """`folder` is the workdir itself, or for a bucket a temporary one that is copied there."""

    def __init__(self, workdir: epath.Path) -> None:
        self.folder = self._workdir = workdir
        self._sent: dict[Path, tuple[int, int]] = {}
        self._due = 0.0
        self._scratch = None
        if in_bucket(workdir) and hosts.leads():
            self._scratch = tempfile.TemporaryDirectory(prefix="jaxmem-")
            self.folder = epath.Path(self._scratch.name)
            metrics = workdir / "metrics.jsonl"
            with reported(f"read {metrics}"):
                if metrics.name in names_in(workdir):
                    metrics.copy(self.folder / metrics.name)

    def upload(self, now: bool) -> None:
        """Copies the files that have changed, if told to do so `now` or if a minute has passed."""
        if not self._scratch or not (now or time.monotonic() > self._due):
            return
        for file in filter(Path.is_file, Path(self.folder).rglob("*")):
            version = file.stat().st_size, file.stat().st_mtime_ns
            if self._sent.get(file) != version:
                with reported(f"write in {self._workdir}"):
                    (self._workdir / file.relative_to(self.folder)).write_bytes(file.read_bytes())
                self._sent[file] = version
        self._due = time.monotonic() + _SECONDS_BETWEEN_UPLOADS

    def close(self) -> None:
        if self._scratch:
            with self._scratch:
                self.upload(now=True)
