"""The arrays and variables of a kernel, at made-up addresses.

A pointer then stays plain arithmetic on integers, on a CPU too. An access subtracts the object's
made-up address and adds its real one, or that of its derivatives.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxkern._custom import ptx

_SPACING = 2**44  # No array is larger.
WINDOWS = {"shared": _SPACING, "local": 2 * _SPACING}  # Their generic addresses start here.


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryObject:
    """
    Attributes:
      space: "global" for an operand, "shared", "local", or "table" for what has an initializer.
      address: in its own space.
      size: in bytes, unless it is an operand.
      dtype: of an operand.
    """

    name: str
    space: str
    address: int
    size: int = 0
    dtype: np.dtype | None = None
    variable: ptx.Variable | None = None

    @property
    def generic_address(self) -> int:
        return WINDOWS.get(self.space, 0) + self.address

    @property
    def is_on_chip(self) -> bool:
        return self.space in WINDOWS


def rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def lay_out(
    module: ptx.Module, dtypes: Sequence[np.dtype], dynamic_shared_bytes: int
) -> dict[str, MemoryObject]:
    """By their names in the PTX. The entry's first parameters are arrays with these dtypes."""
    objects = {
        name: MemoryObject(f"array{i}", "global", (i + 3) * _SPACING, dtype=dtype)
        for i, (name, dtype) in enumerate(zip(module.parameters, dtypes, strict=False))
    }
    ends = dict.fromkeys(WINDOWS, 0)
    dynamic = None
    for variable in sorted(module.variables.values(), key=lambda v: v.size is None):
        space = variable.space if variable.space in WINDOWS else "table"
        size = dynamic_shared_bytes if variable.size is None else variable.size
        address = (len(objects) + 3) * _SPACING
        if space in WINDOWS:
            address = rounded_up(ends[space], max(variable.alignment, 16))
            ends[space] = address + size
        found = MemoryObject(f"{space}{len(objects)}", space, address, size, variable=variable)
        if variable.size is None:  # All such arrays are the same memory.
            found = dynamic = dynamic or found
        objects[variable.name] = found
    return objects
