"""What a user installs, in a fresh environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from processes import environment
from support import ROOT, TINY, flags, only_in_full
from weights_support import SQUARE

pytestmark = pytest.mark.slow
UV = sys.executable, "-m", "uv", "--system-certs"
"""It links cached files into an environment in seconds, where pip would unpack them in minutes."""


def run(*argv, cwd=None):
    ours = "PYTHONPATH", "VIRTUAL_ENV", "XDG_CACHE_HOME", "XLA_FLAGS"
    clean = {key: x for key, x in environment().items() if key not in ours}
    done = subprocess.run(argv, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    return found[0] or version  # Which uv then finds or fetches.


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in "jaxmem", "trainers", "configs", "tests", "benchmarks":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *command, cwd=folder)
    return folder


@pytest.mark.parametrize(("version", "form"), [only_in_full("3.11", "git"), ("3.12", "wheel")])
def test_an_installed_copy_trains_plans_and_exports(repository, tmp_path, version, form):
    python = tmp_path / "env" / "bin" / "python"
    run(*UV, "venv", "--python", interpreter(version), tmp_path / "env")
    if form == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
        data = {"jaxmem/py.typed", "jaxmem/planner/cards.toml"}
        assert data <= set(zipfile.ZipFile(source).namelist())
        run(*UV, "pip", "install", "--python", python, source)
    else:
        run(*UV, "pip", "install", "--python", python, "-r", repository / "pyproject.toml")
        pip = sys.executable, "-m", "pip", "--python", python
        run(*pip, "install", "--no-deps", f"git+file://{repository}")
    (record,) = tmp_path.glob("env/lib/*/site-packages/jaxmem-*.dist-info/RECORD")
    tops = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert tops == {"jaxmem", record.parent.name}

    config = "--config=configs/siglip_digits.py", *flags(TINY | SQUARE | {"model.image.depth": 1})
    run(python, "-m", "jaxmem.train", *config, "--fake_devices=2", "--workdir=run", cwd=tmp_path)
    plan = "--target=cpu:2", "--only=loss", "--json=plan.json"
    run(python, "-m", "jaxmem.plan", *config, *plan, cwd=tmp_path)
    run(python, "-m", "jaxmem.export", "--workdir=run", "--format=hf", "--out=model", cwd=tmp_path)
    assert json.loads((tmp_path / "plan.json").read_text())["rows"][0]["loss_bytes"] > 0
    assert json.loads((tmp_path / "model" / "config.json").read_text())["model_type"] == "siglip"
