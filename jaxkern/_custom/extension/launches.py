"""A wrapper's launch, as an ordinary kernel on the storages that its arguments point to."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxkern._custom import checks, launcher
from jaxkern._custom.declaration import Declaration
from jaxkern._custom.expressions import ADDRESS, WORDS, Expression
from jaxkern._custom.extension.host_source import LOCAL_TYPE
from jaxkern._custom.extension.tensors import Storage
from jaxkern._custom.instance import instantiate
from jaxkern._custom.module import Kernel
from jaxkern._jit.cpp import outline, preprocessor
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive.signature import Slot

_WORD = 8
# How the host's compiler spells what device code has other names for.
_SPELLINGS = {
    r"^void |\(anonymous namespace\)::": "",
    r"jaxkern::Pair<jaxkern::Short<10> ?>": "__half2",
    r"jaxkern::Pair<jaxkern::Short<7> ?>": "__nv_bfloat162",
    r"jaxkern::Short<10>": "__half",
    r"jaxkern::Short<7>": "__nv_bfloat16",
    r"(?<!unsigned )(?<!long )\blong\b(?! long| double)": "int64_t",
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """
    Attributes:
      local_type: the full name of a type inside the kernel.
      arguments: the bytes of each.
    """

    source: Source
    local_type: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: Sequence[bytes]

    def run(self, locate: Callable[[int], tuple[Storage, int] | None], stack_bytes: int) -> None:
        """`locate` gives the storage that an address is in, and the offset in bytes."""
        if 0 in self.grid + self.block:
            return
        slots, numbers = dict[Storage, Slot](), dict[str, int]()

        def number(value: int) -> Expression:
            numbers[name := f"jaxkern_number{len(numbers)}"] = value
            return Expression(name)

        def word(data: bytes) -> Expression:
            if found := locate(int.from_bytes(data, "little")):
                storage, offset = found
                own = Slot(
                    f"tensor{len(slots)}", (str(storage.data.size),), storage.data.dtype.name
                )
                return Expression(
                    ADDRESS,
                    (
                        Expression(slots.setdefault(storage, own).name),
                        number(offset) if offset else Expression(0),
                    ),
                )
            # The compiler must see a null pointer, or it would seem to point anywhere.
            value = int.from_bytes(data, "little", signed=True)
            is_literal = len(data) == 1 or (len(data) == _WORD and not value)
            return Expression(value) if is_literal else number(value)

        passed = [
            Expression(
                WORDS,
                (Expression(len(x)), *(word(x[i : i + _WORD]) for i in range(0, len(x), _WORD))),
            )
            for x in self.arguments
        ]
        function, template_arguments, source, in_source = _kernel(self.source, self.local_type)
        declaration = Declaration(
            *(source, function, template_arguments, in_source),
            inputs=tuple(slots.values()),
            outputs=(Slot("unused", (), "int32"),),
            scratch=(),
            arguments=tuple(passed),
            symbols={},
            candidates=(tuple(numbers.items()),),
            zeroed=frozenset(),
            in_place={},
            grid=self.grid,
            block=self.block,
            shared_bytes=self.shared_bytes,
            stack_bytes=stack_bytes,
        )
        operands = [storage.data for storage in slots]
        names = launcher.written_inputs(instantiate(declaration, operands, {})[0])
        if written := {storage: slot for storage, slot in slots.items() if slot.name in names}:
            outputs = tuple(dataclasses.replace(x, name=f"new_{x.name}") for x in written.values())
            in_place = {f"new_{slot.name}": slot.name for slot in written.values()}
            results = Kernel(
                dataclasses.replace(declaration, outputs=outputs, in_place=in_place), None
            )(*operands)
            for storage, data in zip(written, results if outputs[1:] else [results], strict=True):
                storage.replace(jnp.asarray(data))


@functools.lru_cache(maxsize=256)
def _kernel(source: Source, local_type: str) -> tuple[str, str, Source, outline.Declaration | None]:
    """Its name, its template arguments, what it needs of the source, and its declaration there."""
    name = local_type.removesuffix(f"::{LOCAL_TYPE}")
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    if name.endswith(")"):
        name = name[: preprocessor.start_of_brackets(name, len(name), "()")]
    function, bracket, rest = name.partition("<")
    if re.search(r"lambda|\$_\d", rest):
        raise TypeError(f"{function} takes a lambda, which has no name outside its wrapper")
    in_source = checks.function(source, function, "kernel")
    return function, bracket + rest, source.needed_by(name), in_source
