"""What can be refused from shapes alone, before any data is opened or anything is compiled."""

from jaxmem.errors import UserError
from jaxmem.planner.breakdown import device_bytes, host_parts
from jaxmem.planner.targets import capacity_of, host_memory
from jaxmem.runtime import units
from jaxmem.step.builder import Step


def check(step: Step, force: bool) -> None:
    """Refuses inputs that a device cannot hold, and a host that is too small."""
    local, batch = step.mesh.local_devices, step.config.input.batch_size
    streamed = "inputs" in step.offloaded
    share, capacity = (
        device_bytes(step.batches.piece if streamed else step.batches.whole),
        capacity_of(local),
    )
    remedy = (
        "Lower input.batch_size or model.image.res, or set memory.offload=inputs and a small "
        "memory.microbatch."
    )
    if capacity and share > capacity:
        raise UserError(
            f"A batch of {batch:,} takes {units.memory(share)} of {units.memory(capacity)} on "
            f"each device. {remedy}"
        )
    parts = {name: len(local) * size for name, size in host_parts(step).items() if size}
    if sum(parts.values()) > host_memory() and not force:
        if max(parts.values()) > parts["batches"]:
            remedy = "Use a larger host, memory.sharding=optimizer, Adafactor or LoRA."
        sizes = " and ".join(f"{units.memory(size)} for {name}" for name, size in parts.items())
        raise UserError(
            f"This host has {units.memory(host_memory())} of memory, but the step needs {sizes} "
            f"there. {remedy}"
        )
