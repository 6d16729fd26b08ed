"""Runs the planner's command and reads its JSON."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MIB, GIB = 2**20, 2**30


def plan(config, *flags, status=0, environment=None):
    """Returns the rows. The process is new, so it can have any number of CPU devices."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "plan.json")
        command = [sys.executable, "-m", "jaxmem.plan", f"--config={config}", f"--json={out}"]
        done = subprocess.run(
            [*command, *flags], capture_output=True, text=True, env=os.environ | (environment or {})
        )
        assert done.returncode == status, done.stderr
        assert all(
            x.startswith(("Compiling", "Estimat", "  took", "Measuring"))
            for x in done.stderr.splitlines()
        )
        document = json.loads(out.read_text())
    assert document["format"] == 1
    return document["rows"]


def spread(values):
    values = list(values)
    return max(values) / min(values) - 1


def by_settings(rows, field):
    """Returns each variant's values of a field, in the order of the device counts."""
    groups = {}
    for row in rows:
        groups.setdefault(tuple(row["settings"].values()), []).append(row[field])
    return groups
