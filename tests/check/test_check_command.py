"""The command. The quick tests start real children, which stand in for the checks."""

import json
import socket
import subprocess
import sys

import jax
import pytest
from processes import Process, environment, two_hosts

from jaxmem.check import __main__ as command
from jaxmem.check import catalog, hardware, runner
from jaxmem.check.outcome import Outcome
from jaxmem.errors import UserError
from jaxmem.planner.timing import calibration
from jaxmem.runtime import drivers

STAND_IN = """
import json, os, signal, sys, time
name, *flags = sys.argv[1:]
flags = dict(flag.split("=") for flag in flags)
hardware = dict(platform="gpu", kind="Test card", devices=1, processes=1, fake=False)
hardware["pool_bytes"] = 2**33
hardware |= dict(host_bytes=2**34, cores=2, versions={"jax": "1.0"}, environment={})
result = dict(figures=[["error", 1e-6, 1e-4]])
if name == "hardware":
    result = dict(figures=[], details=hardware)
elif name == "ppermute":
    os.kill(os.getpid(), signal.SIGSEGV)
elif name == "psum":
    os.kill(os.getpid(), signal.SIGKILL)
elif name == "all_gather":
    time.sleep(60)
elif name == "attention":
    result = dict(figures=[["error", float("nan"), 1e-4]])
elif name == "microbatch":
    sys.exit(0)
elif name == "offload":
    raise RuntimeError("no pinned memory " * 20)
elif name == "float16" and not os.path.exists("cache/tried"):
    os.makedirs("cache/tried")
    sys.exit("error: The device is busy.")
elif name == "resume":
    result = dict(figures=[], skipped="No shared folder.")
elif name in ("classify", "ijepa", "segment"):
    seconds = {"classify": 3.0, "ijepa": 5.0, "segment": 50.0}[name]
    details = dict(predicted_step_seconds=2.0, measured_step_seconds=seconds)
    result = dict(figures=[["time", seconds / 2, 3.0]], details=details)
json.dump(result, open(flags["--result"], "w"))
"""


@pytest.fixture
def _stand_ins(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_CHILD", ("-Sc", STAND_IN))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("_stand_ins")
def test_no_crash_kill_or_hang_hides_another_check(tmp_path, capsys):
    assert command.main(["--json=out.json", "--time_limit=2", "--workdir=."]) == 1
    record = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert (record["format"], record["hardware"]["kind"]) == (1, "Test card")
    checks = {check["name"]: check for check in record["checks"]}
    assert list(checks) == list(catalog.CHECKS)
    failures = {
        "ppermute": "crashed (Segmentation fault",
        "psum": "killed",
        "all_gather": "--time_limit of 2 s",
        "attention": "nan",
        "microbatch": "no result",
        "offload": "RuntimeError: no pinned memory",
        "segment": "25, where 3 is allowed",
    }
    statuses = dict.fromkeys(checks, "passed") | dict.fromkeys(failures, "failed")
    assert {name: x["status"] for name, x in checks.items()} == statuses | {"resume": "skipped"}
    assert checks["resume"]["reason"] == "No shared folder."
    assert checks["float16"]["notes"] == [
        "It first failed while other checks ran. The device is busy."
    ]

    table = capsys.readouterr().out
    assert max(map(len, table.splitlines())) <= 120
    for name, reason in failures.items():
        assert reason in checks[name]["reason"]
        assert f"{name} FAILED" in table
        assert checks[name]["remedy"] in " ".join(table.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out.json"]

    assert calibration.load("Test card").ratios == (1.5, 2.5)  # Without the one that failed.
    assert command.main(["--only=classify"]) == 0
    assert calibration.load("Test card").ratios == (1.5, 2.5)


@pytest.mark.usefixtures("_stand_ins")
def test_fake_devices_calibrate_nothing():
    assert command.main(["--only=classify", "--fake_devices=2"]) == 0
    assert not calibration.load("Test card").ratios
    assert command.main(["--only=classify"]) == 0
    assert calibration.load("Test card").ratios == (1.5,)


@pytest.mark.usefixtures("_stand_ins")
def test_a_step_whose_peak_was_hidden_still_calibrates():
    times = dict(predicted_step_seconds=2.0, measured_step_seconds=3.0)
    command._calibrate("Test card", {"classify": Outcome(skipped="No peak.", details=times)})
    assert calibration.load("Test card").ratios == (1.5,)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=atention", "Did you mean 'attention'.*Valid: ppermute, psum"),
        ("--json=missing/out.json", "cannot write missing/out.json"),
        ("--json=/proc/out.json", "cannot write /proc/out.json"),
        (f"--json={__file__}/out.json", "cannot write .*Not a directory"),
        ("--workdir=missing", "Cannot write in missing"),
    ],
)
@pytest.mark.usefixtures("_stand_ins")
def test_bad_flags_are_refused_before_any_check(flag, message):
    with pytest.raises(UserError, match=message):
        command.main([flag])


@pytest.mark.usefixtures("_stand_ins")
def test_a_full_disk_is_named_after_the_table(capsys):
    with pytest.raises(UserError, match="Cannot write /dev/full: No space left"):
        command.main(["--only=classify", "--json=/dev/full"])
    assert "1 passed" in capsys.readouterr().out


def test_help_imports_no_jax():
    argv = sys.executable, "-X", "importtime", "-m", "jaxmem.check", "--help"
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "resume_offloaded" in done.stdout
    assert "jaxlib" not in done.stderr


def test_a_gpu_that_jax_cannot_use_is_not_passed_over(monkeypatch, tmp_path):
    def start(fake_devices):
        drivers.warn_of_unused_gpu(["its library is missing"])
        return jax.devices()

    monkeypatch.setattr(hardware.devices, "start", start)
    monkeypatch.setattr(drivers, "_ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "its library is missing" in hardware.describe(None).notes[0]
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia0").touch()
    with pytest.raises(UserError, match=r"^This machine has a GPU, but .*its library is missing"):
        hardware.describe(None)


@pytest.mark.full
def test_a_missing_driver_gets_a_message():
    env = environment({"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    argv = sys.executable, "-m", "jaxmem.check"
    done = subprocess.run(argv, capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert "nvidia-smi" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.full
def test_every_check_passes_on_a_cpu_in_any_folder(tmp_path):
    usual = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    env = environment(usual | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
    argv = sys.executable, "-m", "jaxmem.check"
    done = subprocess.run(argv, capture_output=True, text=True, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(catalog.CHECKS)} passed, 0 failed, 0 skipped" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 120
    assert "will use the measured times" in done.stdout


@pytest.mark.full
def test_two_hosts_check_together(tmp_path):
    names = ["psum", "offload", "resume_offloaded", "classify"]
    flags = [f"--only={name}" for name in names]
    with two_hosts(*flags, f"--json={tmp_path / 'out.json'}", command="check") as (first, second):
        assert "4 x cpu (fake) in 2 processes" in first.ends_with(0)
        assert "passed" not in second.ends_with(0)
    checks = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert {x["name"]: x["status"] for x in checks} == dict.fromkeys(names, "passed")


@pytest.mark.full
def test_a_crash_on_one_host_fails_that_check_on_all(tmp_path):
    crash = "import os, sys\nif {'psum', '--process_id=1'} <= set(sys.orig_argv): os.abort()\n"
    (tmp_path / "sitecustomize.py").write_text(crash)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    flags += ["--only=psum", "--only=attention", "--fake_devices=1", "--time_limit=60"]
    options = dict(command="check", env={"PYTHONPATH": str(tmp_path)})
    with (
        Process(*flags, "--process_id=0", **options) as first,
        Process(*flags, "--process_id=1", **options) as second,
    ):
        output = first.ends_with(1)
        second.ends_with(1)
    assert "psum FAILED. Its process crashed" in output
    assert "what process 1 found" in output
    assert "1 passed, 1 failed" in output
