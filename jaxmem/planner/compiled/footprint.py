"""What the compiler says about the memory of a program."""

import contextlib
import dataclasses
import re
import warnings
from typing import Any

import jax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered, Traced

from jaxmem.runtime import compiling, devices

_SIZE = r"(\d+(?:\.\d+)?)([KMGTP])"
_TPU_OVERFLOW = re.compile(rf"\({_SIZE}\) exceeds available HBM|Used {_SIZE} of \S+ hbm")


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on one device.

    Attributes:
        peak: Arguments + outputs − donated arguments + temporaries.
        temporaries: What the program needs between its start and its end.
        compiler_peak: XLA's own peak. A TPU's counts on-chip memory; a CPU's omits temporaries.
        refusal: Why there is no program, if there is none. `peak` may still be known.
        notes: What was compiled in place of what was asked for.
        host: What the program itself keeps in the host's memory.
    """

    peak: int | None = None
    temporaries: int | None = None
    compiler_peak: int | None = None
    refusal: str | None = None
    notes: tuple[str, ...] = ()
    host: int = 0

    @classmethod
    def of(cls, compiled: Compiled, platform: str) -> "Footprint":
        stats: Any = compiled.memory_analysis()
        held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
        temporaries = stats.temp_size_in_bytes
        if platform == "tpu" and not hasattr(stats, "total_allocation_bytes"):
            # Under JAX 0.10 a TPU's temporaries are overstated, beyond what its compiler allocates.
            # Its peak is nearer, though it leaves out the gaps between buffers.
            temporaries = max(0, min(temporaries, stats.peak_memory_in_bytes - held))
        host = stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes
        host += stats.host_temp_size_in_bytes - stats.host_alias_size_in_bytes
        return cls(held + temporaries, temporaries, stats.peak_memory_in_bytes, host=host)


def lower(traced: Traced) -> Lowered:
    """Returns what the compiler is given."""
    with warnings.catch_warnings():  # The footprint counts those, as when a sum is scattered.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return traced.lower()


def compile_traced(
    traced: Traced, mesh: Mesh, *, quiet: bool = True, long: bool = False
) -> tuple[Compiled | None, Footprint]:
    """Returns the program and its footprint. If the compiler refuses, the program is None.

    A `long` program for an absent GPU will never run, so its machine code is left unoptimised.
    """
    lowered = lower(traced)
    device = mesh.devices[0]
    usual = {}
    if device.platform == "gpu" and not compiling.Chip.of(device).present:
        usual = {"xla_gpu_mock_custom_calls": True, "xla_gpu_disable_gpuasm_optimizations": long}

    def attempt(**options: bool) -> tuple[Compiled | None, Footprint]:
        try:
            with devices.muted() if quiet else contextlib.nullcontext():
                compiled = lowered.compile({**options, **usual})
        except jax.errors.JaxRuntimeError as error:
            return None, _refusal(str(error))
        return compiled, Footprint.of(compiled, device.platform)

    compiled, footprint = attempt()
    if "tile sizes" in (footprint.refusal or ""):  # JAX 0.10 cannot tile many Triton matmuls.
        compiled, footprint = attempt(xla_gpu_enable_triton_gemm=False)
        note = "XLA could not tile a Triton matmul, so all matmuls were compiled for cuBLAS."
        footprint = dataclasses.replace(footprint, notes=(note,))
    return compiled, footprint


def _refusal(message: str) -> Footprint:
    """Reads a compiler's error. A TPU's, for a program that does not fit, has the whole size."""
    peak = None
    overflow = _TPU_OVERFLOW.search(message)
    if overflow:
        number, unit = (group for group in overflow.groups() if group)
        peak = round(float(number) * 1024 ** ("KMGTP".index(unit) + 1))
    first_line = message.strip().splitlines()[0]
    return Footprint(peak, refusal=first_line[:300])
