"""Joins the processes of one job, and lets them agree. Without a launcher, nothing is attempted."""

import argparse
import logging
import math
import os
import re
import zlib
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmem.errors import UserError


class _Process(NamedTuple):
    """This process's place in its job, as the flags or a launcher give it.

    Attributes:
        processes: How many the job has.
        rank: This one's number among those.
        launcher: JAX's name for the launcher's way of detection.
        job: Tells this job from the launcher's others.
        local_processes: How many share this machine. Under Slurm, the most that share any.
        local_rank: This one's number among those.
        gpus: How many the launcher grants each process, or 0 if it does not say.
    """

    processes: int | None
    rank: int | None
    launcher: str = "deactivate"
    job: str = ""
    local_processes: int = 1
    local_rank: int = 0
    gpus: int = 0


def settings(
    args: argparse.Namespace, env: MutableMapping[str, str], on_tpu: bool
) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a lone process.

    They always name a way of detection, because JAX's own search asks metadata servers.
    """
    address = args.coordinator or env.get("JAX_COORDINATOR_ADDRESS")
    if address and not re.fullmatch(r".+:\d{1,5}", address):
        raise UserError(f"--coordinator is HOST:PORT, not {address!r}.")
    process = _Process(args.num_processes, args.process_id)
    if process.processes is None:
        process = _from_launcher(env) or process
    count, rank = process.processes, process.rank
    if count is None and rank is None and not args.coordinator:
        return _pod(env) if on_tpu else None
    if count == 1:
        return None
    has_rank = count and rank is not None and 0 <= rank < count
    if not (has_rank and (address or process.job)):
        raise UserError(
            "Several processes need --coordinator HOST:PORT, the same for all. Without a launcher, "
            "they also need --num_processes N, and each a --process_id from 0 to N - 1."
        )

    if not address:  # JAX finds the host, but would give all steps of a Slurm job the same port.
        jobs_port = 61_440 + zlib.crc32(process.job.encode()) % 4096
        port = env.setdefault("JAX_COORDINATOR_PORT", str(jobs_port))
        address = f"127.0.0.1:{port}" if process.local_processes == count else None
    found: dict[str, Any] = dict(coordinator_address=address, num_processes=count, process_id=rank)
    if address and address.startswith(("localhost:", "127.0.0.1:")):
        found["coordinator_bind_address"] = address  # JAX would listen on every interface.
    if "JAX_LOCAL_DEVICE_IDS" not in env:
        found["local_device_ids"] = _local_device_ids(process, env)
    found["cluster_detection_method"] = "deactivate" if address else process.launcher
    return found


def _from_launcher(env: Mapping[str, str]) -> _Process | None:
    if "OMPI_COMM_WORLD_SIZE" in env:
        job, _, _ = env.get("OMPI_MCA_orte_hnp_uri", "").partition(";")
        return _Process(
            processes=int(env["OMPI_COMM_WORLD_SIZE"]),
            rank=int(env["OMPI_COMM_WORLD_RANK"]),
            launcher="ompi",
            job=job,
            local_processes=int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]),
            local_rank=int(env["OMPI_COMM_WORLD_LOCAL_RANK"]),
        )
    if "SLURM_STEP_NUM_TASKS" in env:  # Set by srun, and not by sbatch alone.
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        # The first variable is as "4(x2),3", and the second as "2" or "a100:2".
        by_node = re.findall(r"(?:^|,)(\d+)", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        gpus = re.findall(r"(?:^|[,:])(\d+)(?=,|$)", env.get("SLURM_GPUS_PER_TASK", ""))
        evenly = math.ceil(tasks / int(env["SLURM_STEP_NUM_NODES"]))
        return _Process(
            processes=tasks,
            rank=int(env["SLURM_PROCID"]),
            launcher="slurm",
            job=f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}",
            local_processes=max(map(int, by_node), default=evenly),
            local_rank=int(env["SLURM_LOCALID"]),
            gpus=sum(map(int, gpus)),
        )
    return None


def _local_device_ids(process: _Process, env: Mapping[str, str]) -> list[int]:
    """Returns the GPUs that this process takes, or an empty list for all that it sees.

    Processes that share a machine share out the GPUs that they all see, unless each has been given
    its own. Where nothing lists the GPUs, they take one each.
    """
    if process.local_processes == 1:
        return []
    listed = env.get("CUDA_VISIBLE_DEVICES")
    if not listed:
        return [] if process.gpus else [process.local_rank]
    visible = len(listed.split(","))
    if process.gpus:
        each = process.gpus
        has_its_own = visible <= each
    else:
        each = visible // process.local_processes
        on_node = int(env.get("SLURM_GPUS_ON_NODE", 0)) if process.launcher == "slurm" else 0
        has_its_own = each == 0 or visible * process.local_processes <= on_node
    first = process.local_rank * each
    return [] if has_its_own else list(range(first, first + each))


def _pod(env: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the settings on a TPU. If `env` lists no workers, JAX asks the VM's metadata."""
    workers = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if workers:
        several = "," in workers or "MEGASCALE_COORDINATOR_ADDRESS" in env
        return dict(cluster_detection_method="gketpu") if several else None
    return None if "TPU_SKIP_MDS_QUERY" in env else dict(cluster_detection_method="gcetpu")


def join(args: argparse.Namespace) -> None:
    """Waits for the job's other processes, if it has any. Call it before any device is used."""
    # JAX sets that variable only where it has found a chip.
    on_tpu = "TPU_ML_PLATFORM" in os.environ and "tpu" in (jax.config.values["jax_platforms"] or "")
    found = settings(args, os.environ, on_tpu and not args.fake_devices)
    if found is None:
        return
    log = logging.getLogger("jaxmem")
    log.info("Joining the other processes at %s.", found.get("coordinator_address") or "process 0")
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    try:
        jax.distributed.initialize(**found, heartbeat_timeout_seconds=args.host_timeout)
    except (ValueError, IndexError):  # As from metadata that lists no workers.
        if found["cluster_detection_method"] != "gcetpu":
            raise
        log.info("This TPU is no part of a pod.")


def leads() -> bool:
    """Whether this is the one process that writes logs."""
    return jax.process_index() == 0


def own_rows(devices: Sequence[jax.Device], batch_size: int) -> list[int]:
    """Returns this process's places in a batch split over `devices`.

    They need not follow each other: on a TPU pod, the hosts' devices may alternate.
    """
    each = batch_size // len(devices)
    own = (i for i, device in enumerate(devices) if device.process_index == jax.process_index())
    return [row for i in own for row in range(i * each, (i + 1) * each)]


def everyone(*numbers: int) -> list[list[int]]:
    """Returns each process's 32-bit numbers, by process. All must call it together."""
    own = np.array(numbers, np.uint32)
    if jax.process_count() == 1:
        return [own.tolist()]
    return multihost_utils.process_allgather(own).tolist()


def leaders_value(number: int) -> int:
    """Returns the `number` that the leading process gives. All must call it together."""
    (value,), *_ = everyone(number)
    return value
