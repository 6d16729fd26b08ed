"""Keeps the hosts' commands in step, so that their checks start together and join each other."""

import argparse
import json
import logging
import os
import socket
from typing import Any

import jax
from jax._src import distributed  # Only its client lets hosts talk without taking their devices.

from jaxmem.runtime import hosts

_GRACE_SECONDS = 120


class Team:
    """The commands of all hosts. Building it waits for them, and starts no device.

    Attributes:
        size: How many there are.
        leads: Whether this is process 0, which reports for all.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        hosts.join(args)
        self._job = distributed.global_state
        self.size: int = self._job.num_processes
        self.leads: bool = self._job.process_id == 0
        self._host_timeout = args.host_timeout
        self._patience_ms = 1000 * (args.time_limit + _GRACE_SECONDS)
        self._exchanges = 0
        if not self.leads:
            logging.getLogger("jaxmem").setLevel(logging.WARNING)

    def exchange(self, value: Any) -> list[Any]:
        """Returns each process's `value`, by process. All must call it together."""
        client = self._job.client
        if client is None:
            return [value]
        self._exchanges += 1
        folder = f"jaxmem/check/{self._exchanges}"
        client.key_value_set(f"{folder}/{self._job.process_id}", json.dumps(value))
        keys = [f"{folder}/{rank}" for rank in range(self.size)]
        return [json.loads(client.blocking_key_value_get(key, self._patience_ms)) for key in keys]

    def flags(self) -> list[str]:
        """Returns the flags with which the next children join each other. All call it together.

        Each check gets a port of its own, so that what is left of one cannot disturb the next.
        """
        if self.size == 1:
            return ["--num_processes=1"]
        port, *_ = self.exchange(_free_port())
        host, _, _ = str(self._job.coordinator_address).rpartition(":")
        return [
            f"--coordinator={host}:{port}",
            f"--num_processes={self.size}",
            f"--process_id={self._job.process_id}",
            f"--host_timeout={self._host_timeout}",
        ]

    def environment(self) -> dict[str, str]:
        """Returns a child's variables, which give it the GPUs that this process was dealt."""
        own = jax.config.values["jax_cuda_visible_devices"]
        if self.size == 1 or own == "all":
            return dict(os.environ)
        return os.environ | {"JAX_LOCAL_DEVICE_IDS": own}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
