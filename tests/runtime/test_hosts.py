import argparse
import os
import re
import shutil
import signal
import types
from unittest import mock

import jax
import pytest
from jax._src import clusters, distributed
from processes import two_hosts, wait_for
from support import (
    flags,
    only_in_full,
    read_metrics,
    tiny_classify,
    tiny_config,
    tiny_distill,
    tiny_ijepa,
    tiny_segment,
)

from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.loop import training
from jaxmem.runtime import cli, hosts


def parse(*argv):
    parser = argparse.ArgumentParser()
    cli.add_devices(parser)
    return parser.parse_args(argv)


def settings(*argv, on_tpu=False, **env):
    return hosts.settings(parse(*argv), env, on_tpu)


def slurm(nodes, tasks, names="gpu[07-09,12],x", step=0):
    values = dict(STEP_NUM_TASKS=tasks, NTASKS=tasks, STEP_NUM_NODES=nodes, STEP_NODELIST=names)
    values |= dict(PROCID=0, LOCALID=1, JOB_ID=4101, STEP_ID=step)
    return {f"SLURM_{name}": str(x) for name, x in values.items()}


def open_mpi(neighbours, **more):
    world = dict(SIZE=4, RANK=0, LOCAL_SIZE=neighbours, LOCAL_RANK=1)
    return {f"OMPI_COMM_WORLD_{name}": str(x) for name, x in world.items()} | more


def seeing(gpus, **more):
    return dict(CUDA_VISIBLE_DEVICES=",".join(map(str, range(gpus))), **more)


MPIRUN = dict(OMPI_MCA_orte_hnp_uri="196608.0;tcp://n1,n2:4000")


@pytest.fixture
def join(monkeypatch):
    """Returns what JAX makes of an environment. Its server and its client are stand-ins."""

    def run(*argv, **env):
        state, runtime, options = distributed.State(), mock.Mock(), {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            patch.setattr(distributed, "_jax", runtime)
            patch.setattr(state, "initialize_preemption_sync_manager", lambda: None)
            patch.setattr(jax.distributed, "initialize", state.initialize)
            for config in jax.config, distributed.config:
                patch.setattr(config, "update", options.__setitem__)
            hosts.join(parse(*argv))
        listens, count = runtime.get_distributed_runtime_service.call_args.args
        host, port = state.coordinator_address.split(":")
        gpus = options.get("jax_cuda_visible_devices", "all")
        return types.SimpleNamespace(host=host, port=port, listens=listens, count=count, gpus=gpus)

    return run


def test_a_lone_process_attempts_nothing():
    assert settings() is None
    assert settings(SLURM_JOB_ID="1", SLURM_NTASKS="8", SLURM_PROCID="0") is None  # Without srun.
    assert settings(**slurm(1, 1)) is None
    assert settings("--num_processes=1", **slurm(4, 4)) is None
    assert settings(on_tpu=True, TPU_WORKER_HOSTNAMES="localhost") is None
    assert settings(on_tpu=True, TPU_SKIP_MDS_QUERY="1") is None
    assert settings(TPU_WORKER_HOSTNAMES="a,b") is None


@pytest.mark.parametrize(
    ("env", "host", "gpus"),
    [
        (slurm(4, 4), "gpu07", "all"),
        (slurm(2, 4, "a1,b[2-3]"), "a1", "1"),
        (slurm(2, 4) | dict(CUDA_VISIBLE_DEVICES="5"), "gpu07", "all"),
        (slurm(2, 4) | dict(SLURM_GPUS_PER_TASK="4"), "gpu07", "all"),
        (slurm(2, 4) | dict(JAX_LOCAL_DEVICE_IDS="2,3"), "gpu07", "2,3"),
        (slurm(2, 4) | seeing(2, SLURM_GPUS_PER_TASK="1"), "gpu07", "1"),
        (slurm(2, 4) | seeing(8, SLURM_GPUS_PER_TASK="a100:2"), "gpu07", "2,3"),
        (slurm(2, 4) | seeing(4, SLURM_GPUS_PER_TASK="4"), "gpu07", "all"),
        (slurm(2, 4) | seeing(4, SLURM_GPUS_ON_NODE="4"), "gpu07", "2,3"),
        (slurm(2, 4) | seeing(4, SLURM_GPUS_ON_NODE="8"), "gpu07", "all"),
        (slurm(2, 4) | seeing(4, SLURM_STEP_TASKS_PER_NODE="3,1"), "gpu07", "1"),
        (open_mpi(2, **MPIRUN) | seeing(4, SLURM_GPUS_PER_TASK="4"), "n1", "2,3"),
        (slurm(2, 2) | open_mpi(2, **MPIRUN), "n1", "1"),
        (open_mpi(1, **MPIRUN), "n1", "all"),
        (open_mpi(2, JAX_COORDINATOR_ADDRESS="n5:1"), "n5", "1"),
    ],
)
def test_launchers_are_recognised(join, env, host, gpus):
    found = join(**env)
    assert (found.host, found.count, found.gpus) == (host, 4, gpus)


def test_the_steps_of_a_job_have_ports_of_their_own(join):
    assert len({join(**slurm(4, 4, step=step)).port for step in (0, 0, 1, 2)}) == 3


def test_a_job_on_one_machine_listens_on_loopback_alone(join):
    by_hand = join("--coordinator=127.0.0.1:7", "--num_processes=2", "--process_id=0")
    for found in by_hand, join(**slurm(1, 4)), join(**open_mpi(4, **MPIRUN)):
        assert found.listens == f"{found.host}:{found.port}" == f"127.0.0.1:{found.port}"


def test_a_pod_is_left_to_the_one_detection_that_suits_it():
    listed = settings(on_tpu=True, TPU_WORKER_HOSTNAMES="a,b")
    assert listed == {"cluster_detection_method": clusters.GkeTpuCluster.name}
    assert settings(on_tpu=True) == {"cluster_detection_method": clusters.GceTpuCluster.name}


def test_open_mpi_5_needs_an_address():
    with pytest.raises(UserError, match="need --coordinator"):
        settings(**open_mpi(2))


@pytest.mark.parametrize(
    "argv",
    [
        "--coordinator=a:1",
        "--process_id=0",
        "--coordinator=a --num_processes=2 --process_id=0",
        "--coordinator=a:1 --num_processes=2 --process_id=2",
    ],
)
def test_incomplete_flags_are_refused(argv):
    with pytest.raises(UserError, match="HOST:PORT"):
        settings(*argv.split())


def few(config, evaluator, **changes):
    entry = plain(load_config(f"configs/{config}.py").evals[evaluator])
    return {"evals": {"few": entry | dict(data=dict(split="test[:11]"), batch_size=8) | changes}}


OFFLOADED = dict(offload="inputs+optimizer", microbatch=1, hold_inputs_mib=0, sharding="optimizer")
VALIDATED = {
    "evals": {"val": dict(type="loss", data=dict(split="test[:11]"), prefix="z/val_")},
    "loss.duplicates": "ignore",
    "memory.microbatch": 2,
}
CASES = {
    "ppermute": lambda: tiny_config(few("siglip_digits", "pairs")),
    "psum": lambda: tiny_config({"loss.collective": "psum", "spmd": "pmap"} | VALIDATED),
    "ijepa": lambda: tiny_ijepa({"memory.sharding": "fsdp"}),
    "offloaded": lambda: tiny_classify({"mixup.p": 0.5, "model.width": 32, "memory": OFFLOADED}),
    "distill": lambda: tiny_distill({"model.student": "tiny"}),
    "segment": lambda: tiny_segment(few("segment_small", "digits")),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", [x if x == "ppermute" else only_in_full(x) for x in CASES])
def test_two_hosts_give_the_run_of_one_and_one_resumes_it(case, tmp_path):
    config = override(CASES[case](), dict(total_steps=4, ckpt_steps=2, log_training_steps=1))
    (file := tmp_path / "config.py").write_text(f"def get_config():\n    return {plain(config)}\n")
    with two_hosts(f"--config={file}", f"--workdir={tmp_path}/two", slurm=case == "psum") as pair:
        leader, other = (process.ends_with(0) for process in pair)
    assert "Trained 4 steps" in leader
    assert not re.search("Trained|Compiling|step 4/4", other)
    assert len(list(tmp_path.glob("two/events.*"))) == 1

    one = override(
        config, {"memory": dict(sharding="replicate", offload="none"), "spmd": "shard_map"}
    )
    training.train(one, jax.devices()[:4], str(tmp_path / "one"))
    expected = read_metrics(tmp_path / "one")
    for found, wanted in zip(read_metrics(tmp_path / "two"), expected, strict=True):
        for name in "step", "training_loss", "l2_grads", *(k for k in wanted if k[:2] == "z/"):
            assert found[name] == pytest.approx(wanted[name], rel=1e-4 + 0.01 * ("seg" in name))

    if case != "psum":
        shutil.rmtree(tmp_path / "two" / "checkpoints" / "4")
        other_costs = {"memory.remat": "dots", "evals": {}}
        resumed = training.train(
            override(one, other_costs), jax.devices()[:1], str(tmp_path / "two")
        )
        assert resumed.metrics["training_loss"] == pytest.approx(
            expected[-1]["training_loss"], rel=1e-4
        )


NOTING = """
import hashlib, os, toy_trainer
from jaxmem.data import register_op

@register_op("note", inkey="image")
def note():
    def transform(data, rng):
        with open(f"{os.path.dirname(__file__)}/read{os.getpid()}", "a") as file:
            print(hashlib.sha256(data).hexdigest(), file=file)
        return data
    return transform

def get_config():
    config = toy_trainer.get_config()
    config.input.pp = "note|" + config.input.pp
    return config
"""


@pytest.mark.slow
def test_hosts_read_apart_save_together_on_a_signal_and_do_not_outlive_each_other(tmp_path):
    (tmp_path / "noting.py").write_text(NOTING)
    keys = {"total_steps": 10**6, "ckpt_steps": 0, "log_training_steps": 5, "ckpt_minutes": 0.01}
    run = tmp_path / "run"
    argv = f"--config={tmp_path}/noting.py", *flags(keys), f"--workdir={run}", "--host_timeout=10"

    def saved():
        return max(
            (int(x.name) for x in run.glob("checkpoints/*") if x.name.isdecimal()), default=0
        )

    with two_hosts(*argv) as pair:
        wait_for(lambda: saved() > 10, *pair)  # Only the clock asks for these.
        pair[1].send_signal(signal.SIGTERM)
        leader, _ = (process.ends_with(128 + signal.SIGTERM) for process in pair)
        first, second = ({*(tmp_path / f"read{x.pid}").read_text().split()[:80]} for x in pair)
    stopped = saved()
    assert f"Saved step {stopped:,} and stopped" in leader
    assert read_metrics(run)[-1]["step"] == stopped
    assert min(len(first), len(second)) > 70
    assert not first & second

    # A frozen host closes no connection, so only the heartbeat can reveal it.
    with two_hosts(*argv) as pair:
        wait_for(lambda: saved() > stopped, *pair)
        pair[1].send_signal(signal.SIGSTOP)
        assert pair[0].wait(timeout=10 + 30)
    with two_hosts(*argv) as pair:
        last = saved()
        wait_for(lambda: saved() > last, *pair)
        pair[0].kill()
        assert pair[1].wait(timeout=10 + 30)


def test_a_host_reads_the_rows_of_its_devices_wherever_they_stand():
    pod = [types.SimpleNamespace(process_index=i) for i in (0, 1, 0, 1)]
    assert hosts.own_rows(pod, 8) == [0, 1, 4, 5]
