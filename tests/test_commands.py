"""The commands in the README, on shrunken models, and the races."""

import re
import shlex
import subprocess
import sys

import jax
import pytest
from processes import Process, environment
from support import ROOT, flags
from weights_support import write_images

SMALL = {f"model.{x}": dict(width=8, depth=1, mlp_dim=8, num_heads=1) for x in ("image", "text")}
SHRINK = {
    "plan": SMALL | {"input.batch_size": 64},
    "train": SMALL
    | {"model_init": None, "total_steps": 2, "input.batch_size": 4, "input.data.holdout": 0.5},
    "export": {},
}


def joined(path):
    return re.sub(r"\\\n *", "", (ROOT / path).read_text())


README = joined("README.md")
FIRST = re.findall(r"^(\./run [^#\n]*?) *(?:#.*)?$", README, re.MULTILINE)


def test_the_readmes_first_commands_are_in_ci():
    names = [command.split()[1] for command in FIRST]
    assert names == ["train", "test", "plan", "train", "train", "compare"]
    assert all(f"\n{command}" in joined(".ci/run") for command in FIRST[:2])


@pytest.mark.full
def test_the_readmes_two_runs_agree(tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for command in FIRST[3:]:
        _, name, *words = shlex.split(command)
        shorter = ["--config.total_steps=20", "--fake_devices=2"] if name == "train" else []
        with Process(*words, *shorter, command=name, cwd=tmp_path) as run:
            output = run.ends_with(0)
    assert "Results: ppermute and psum agree." in output
    assert (tmp_path / "comparison.html").exists()


@pytest.mark.newest
@pytest.mark.compiler
def test_the_readme_shows_the_real_comparison():
    argv = sys.executable, "-m", "jaxmem.plan", *shlex.split(FIRST[2])[2:]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert done.returncode == 0, done.stderr
    progress, shown = re.search(r"```text\n(.*?)\n\.\.\.\n(.*?)```", README, re.DOTALL).groups()
    assert progress in done.stderr
    if jax.__version__ == "0.10.2":
        assert [part for part in shown.split("\n...\n") if part not in done.stdout] == []
    else:  # Another compiler gives other figures, but must lead to the same verdict.
        fused_is_least = r"On h100:32, fused \w+ (takes|and fused \w+ take) the least memory"
        others_grow = r"memory grows only with autodiff \w+ \([^)]*\) and autodiff \w+ \([^)]*\)\."
        for text in shown, done.stdout:
            words = " ".join(text.split())
            assert re.search(fused_is_least, words)
            assert re.search(others_grow, words)


@pytest.mark.compiler
def test_the_readmes_other_commands_run(tmp_path):
    image = write_images(tmp_path)[1]
    for i in range(8):
        (tmp_path / f"{i}.png").write_bytes(image.read_bytes())
    (tmp_path / "pairs.csv").write_text(
        "image,caption\n" + "".join(f"{i}.png,a {i}\n" for i in range(8))
    )
    commands = re.findall(r"^python -m jaxmem\.(\w+) (.*)$", README, re.MULTILINE)
    assert [name for name, _ in commands] == list(SHRINK)
    for name, words in commands:
        with Process(*shlex.split(words), *flags(SHRINK[name]), command=name, cwd=tmp_path) as run:
            output = run.ends_with(0)
        assert name != "plan" or "python -m jaxmem.train" in output
    assert (tmp_path / "my-siglip" / "model.safetensors").exists()


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    ("race", "contender"), [("losses", "ppermute, tile 32"), ("attention", "blockwise")]
)
def test_the_races_run_in_their_reduced_form(race, contender):
    argv = sys.executable, ROOT / "benchmarks" / "race.py", race, "--reduced"
    done = subprocess.run(argv, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"{contender} +[\d.]+ ms", done.stdout)
