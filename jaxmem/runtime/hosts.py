"""Joins the processes of one job, and lets them agree. Without a launcher, nothing is attempted."""

import argparse
import logging
import os
import re
import zlib
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmem.errors import UserError


def settings(args: argparse.Namespace, env: MutableMapping[str, str], on_tpu: bool) -> Any:
    """Returns the arguments of `jax.distributed.initialize`, or None for a lone process.

    They always name a way of detection, because JAX's own search asks metadata servers.
    """
    count, rank, address = args.num_processes, args.process_id, args.coordinator
    address = address or env.get("JAX_COORDINATOR_ADDRESS")
    if address and not re.fullmatch(r".+:\d{1,5}", address):
        raise UserError(f"--coordinator is HOST:PORT, not {address!r}.")
    method, job, neighbours, place = "deactivate", "", 1, 0
    if count is None and "OMPI_COMM_WORLD_SIZE" in env:
        count, rank, neighbours, place = (
            int(env[f"OMPI_COMM_WORLD_{name}"])
            for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
        )
        method, job = "ompi", env.get("OMPI_MCA_orte_hnp_uri", "").partition(";")[0]
    elif count is None and "SLURM_STEP_NUM_TASKS" in env:  # Set by srun, and not by sbatch alone.
        count, rank, nodes, place = (
            int(env[f"SLURM_{name}"])
            for name in ("STEP_NUM_TASKS", "PROCID", "STEP_NUM_NODES", "LOCALID")
        )
        method, job = "slurm", f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        neighbours = -(-count // nodes)
    elif count is None and rank is None and not args.coordinator:
        return _pod(env) if on_tpu else None
    if count == 1:
        return None
    if not ((address or job) and count and rank is not None and 0 <= rank < count):
        raise UserError(
            "Several processes need --coordinator HOST:PORT, the same for all. Without a launcher, "
            "they also need --num_processes N, and each a --process_id from 0 to N - 1."
        )
    if not address:  # JAX finds the host, but would give all steps of a Slurm job the same port.
        port = env.setdefault("JAX_COORDINATOR_PORT", str(61_440 + zlib.crc32(job.encode()) % 4096))
        address = f"127.0.0.1:{port}" if neighbours == count else None
    found = dict(coordinator_address=address, num_processes=count, process_id=rank)
    if address and address.startswith(("localhost:", "127.0.0.1:")):
        found["coordinator_bind_address"] = address  # JAX would listen on every interface.
    if "JAX_LOCAL_DEVICE_IDS" not in env:
        # Processes that share a machine take a GPU each, unless each has been given its own.
        visible = env.get("CUDA_VISIBLE_DEVICES")
        given = "SLURM_GPUS_PER_TASK" in env or (visible and len(visible.split(",")) < neighbours)
        found["local_device_ids"] = [place] if neighbours > 1 and not given else []  # [] is all.
    return found | dict(cluster_detection_method="deactivate" if address else method)


def _pod(env: MutableMapping[str, str]) -> dict[str, str] | None:
    """Where the environment does not list the workers, JAX asks the TPU VM's own metadata."""
    if workers := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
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


def own_rows(devices: Sequence[Any], batch_size: int) -> list[int]:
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
