"""Runs scripts beside open_clip and timm, which need a PyTorch and an environment of their own."""

import os
import subprocess
from pathlib import Path

SCRIPTS = Path(__file__).parent / "open_clip_scripts"


def run(script, *arguments):
    """Returns what a script of `SCRIPTS` prints. `.ci/full` sets up the interpreter."""
    python = os.environ.get("OPEN_CLIP_PYTHON")
    assert python, "Set OPEN_CLIP_PYTHON to an interpreter that has open_clip, as .ci/full does."
    command = [python, str(SCRIPTS / script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
