"""What the compiler says about the memory of a program."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on one device.

    Attributes:
        arguments: What the program is given.
        outputs: What it returns, apart from what takes the place of a donated argument.
        temporaries: What it needs meanwhile.
    """

    arguments: int
    outputs: int
    temporaries: int

    @classmethod
    def of(cls, compiled: Any) -> "Footprint":
        m = compiled.memory_analysis()
        fresh = m.output_size_in_bytes - m.alias_size_in_bytes
        return cls(m.argument_size_in_bytes, fresh, m.temp_size_in_bytes)

    @property
    def peak(self) -> int:
        return self.arguments + self.outputs + self.temporaries
