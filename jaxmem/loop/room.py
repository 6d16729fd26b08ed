"""What can be refused from shapes alone, before any data is opened or anything is compiled."""

from jaxmem.errors import UserError
from jaxmem.planner.breakdown import host_parts
from jaxmem.planner.targets import capacity_of
from jaxmem.runtime import units
from jaxmem.runtime.host_share import count_sharers, host_memory
from jaxmem.step.builder import Step
from jaxmem.step.sharding import device_bytes

_SMALLER_BATCHES = (
    "Lower input.batch_size or model.image.res, or set memory.offload=inputs and a small "
    "memory.microbatch."
)
_SMALLER_STATE = "Use a larger host, memory.sharding=optimizer, Adafactor or LoRA."


def check(step: Step, force: bool) -> None:
    """Refuses inputs that a device cannot hold, and a host that is too small. All call it."""
    count_sharers()
    _check_devices(step)
    if not force:
        _check_host(step)


def _check_devices(step: Step) -> None:
    inputs = step.batches.piece if "inputs" in step.offloaded else step.batches.whole
    needed = device_bytes(inputs)
    capacity = capacity_of(step.mesh.local_devices)
    if capacity and needed > capacity:
        raise UserError(
            f"A batch of {step.config.input.batch_size:,} takes {units.memory(needed)} of "
            f"{units.memory(capacity)} on each device. {_SMALLER_BATCHES}"
        )


def _check_host(step: Step) -> None:
    devices = len(step.mesh.local_devices)
    parts = {name: size for name, size in host_parts(step, devices).items() if size}
    if sum(parts.values()) > host_memory():
        remedy = _SMALLER_STATE if max(parts.values()) > parts["batches"] else _SMALLER_BATCHES
        sizes = " and ".join(f"{units.memory(size)} for {name}" for name, size in parts.items())
        raise UserError(
            f"This host has {units.memory(host_memory())} of memory for each process, but the step "
            f"needs {sizes} there. {remedy}"
        )
