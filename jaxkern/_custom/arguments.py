"""Writes the C++ arguments of a user's function, and checks that each suits its parameter."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkern._custom.declaration import Constant, Constants, Pool
from jaxkern._custom.expressions import ADDRESS, WORDS, Expression
from jaxkern._custom.instance import Instance
from jaxkern._jit import headers, launch
from jaxkern._jit.launch import Shape
from jaxkern._primitive.signature import Slot

_KEYWORDS = {"true": True, "false": False}
_BYTES = {"bool": 0, "int8_t": 1, "int": 4, "int64_t": 8}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One of the entry's arrays. Items lie `pitch` elements apart."""

    slot: Slot
    batch: Shape
    pitch: int
    is_result: bool


def batch_of(buffers: Sequence[Buffer]) -> Shape:
    return np.broadcast_shapes(*(buffer.batch for buffer in buffers))


def element_type(instance: Instance, slot: Slot | None) -> str:
    """The C++ type of a slot's elements, or T."""
    if slot and slot.dtype:
        return launch.cpp_type(slot.dtype)
    depth = instance.depth
    return f"{'jaxkern::Dual<' * depth}{launch.cpp_type(instance.dtype)}{'>' * depth}"


def uses_torch(instance: Instance) -> bool:
    return any(map(headers.is_of_torch, instance.declaration.source.headers))


class Arguments:
    """In the entry, `item.of` finds an item in `array0` and so on, and `numbers.at` has integers.

    Attributes:
      numbers: those that the entry is given: the batch's extents, each buffer's strides, and more.
      concepts: declarations that must come before the entry.
      checks: statements that must come before the arguments are used.
    """

    def __init__(
        self, instance: Instance, constants: Constants, buffers: Sequence[Buffer], min_rank: int = 0
    ) -> None:
        extents, strides = launch.collapse(batch_of(buffers), [buffer.batch for buffer in buffers])
        padding = max(min_rank - len(extents), 0)
        self.numbers = [*extents, *[1] * padding]
        self.rank = len(self.numbers)
        for buffer, own_strides in zip(buffers, strides, strict=True):
            self.numbers += [stride * buffer.pitch for stride in (*own_strides, *[0] * padding)]
        self.concepts: list[str] = []
        self.checks: list[str] = []
        self._instance, self._values = instance, _KEYWORDS | instance.values(constants)
        self._buffers = {buffer.slot.name: (i, buffer) for i, buffer in enumerate(buffers)}
        if instance.declaration.pool:
            self._values[Pool.UNITS] = self._buffers[Pool.COUNTERS][1].pitch - 1
        for output, source in instance.declaration.in_place.items():
            self._buffers[source] = self._buffers[output]

    def require(self, condition: str, message: str) -> None:
        text = message.replace("\\", "").replace('"', "'")
        self.checks.append(f'static_assert({condition}, "jaxkern: {text}");')

    def of_function(self) -> list[str]:
        """For a function whose type is `Kernel`."""
        declaration, advice = self._instance.declaration, "; see the signature and arguments="
        listed = declaration.arguments
        count = f"it must take {len(listed)} parameters: {', '.join(map(str, listed))}"
        self.require(f"jaxkern::Takes<Kernel, {len(listed)}>", count + advice)
        texts = []
        for position, argument in enumerate(listed):
            spelled = declaration.parameter(position)
            which = f"'{spelled}'" if spelled else f"parameter {position + 1}"
            parameter = f"jaxkern::ParameterType<{position}, Kernel>"
            text, condition, requirement = self.convert(argument, parameter)
            self.require(condition, f"{which} gets {argument}, so it must be {requirement}{advice}")
            texts.append(text)
        return texts

    def convert(self, argument: Expression, to: str) -> tuple[str, str, str]:
        """The argument as the C++ type `to`, a condition on that type, and that in words."""
        if argument.is_struct:
            return self._struct(argument, to)
        if argument.head == WORDS:
            size, *words = argument.operands
            listed = ", ".join(map(self._word, words))
            return f"jaxkern::from_words<{to}, {size}>({listed})", "true", ""
        if argument.name in self._buffers:
            return self._operand(argument.name or "", to)
        if argument.name and argument.name not in self._values:
            pointer = "jaxkern::stream()" if argument.name == "stream" else "nullptr"
            return f"({to}){pointer}", f"jaxkern::kIsPointer<{to}>", "a pointer"
        value = argument.evaluate(self._values)
        if isinstance(value, float):
            return f"{to}({value!r})", f"jaxkern::Holds<{to}, double>", "a float"
        smallest = _smallest_type(argument, value)
        # A size that meets a float is more often a mistake in the order than meant.
        concept = "Counts" if argument.name else "Represents"
        condition = f"jaxkern::{concept}<{to}, {_BYTES[smallest]}>"
        return f"{to}({self._number(value)})", condition, f"{smallest} or a wider integer"

    def pointer_to(self, name: str) -> tuple[str, Slot]:
        index, buffer = self._buffers[name]
        return f"item.of(array{index}, numbers.at + {self.rank * (index + 1)})", buffer.slot

    def is_operand(self, argument: Expression) -> bool:
        return argument.name in self._buffers

    def _number(self, value: Constant) -> str:
        self.numbers.append(int(value))
        return f"numbers.at[{len(self.numbers) - 1}]"

    def _word(self, word: Expression) -> str:
        if word.head == ADDRESS:
            operand, offset = word.operands
            return f"(const char*){self.pointer_to(operand.name or '')[0]} + {self._word(offset)}"
        return self._number(self._values[word.name]) if word.name else f"{word}ll"

    def _operand(self, name: str, to: str) -> tuple[str, str, str]:
        instance, (pointer, slot) = self._instance, self.pointer_to(name)
        element = element_type(instance, slot)
        condition = f"jaxkern::kPointsTo<{to}, {element}>"
        requirement = f"a pointer to {element} ({name} is {np.dtype(instance.dtype_of(slot))})"
        if any(result.name == name for result in instance.declaration.results):
            condition += f" && !jaxkern::kIsReadOnly<{to}>"
            requirement += ", not const"
        elif not slot.core:
            condition += f" || jaxkern::Holds<{to}, {element}>"
            requirement += ", or its value"
        if uses_torch(instance) and slot.core:
            shape = slot.core_shape(dict(instance.sizes))
            pointer = ", ".join([pointer, *map(self._number, shape)])
            condition += f" || jaxkern::Accesses<{to}, {element}, {len(shape)}>"
            requirement += f", or an accessor of {len(shape)} axes"
        return f"jaxkern::pass<{to}>({pointer})", condition, requirement

    def _struct(self, argument: Expression, to: str) -> tuple[str, str, str]:
        """C++ sets the fields that a list leaves out to zero, so no longer list may fit."""
        fields = {id(field): self._field(field) for field in argument.fields()}

        def braces(x: Expression, with_values: bool, longer: Expression | None = None) -> str:
            if not x.is_struct:
                kind, value = fields[id(x)]
                return f"jaxkern::{kind}{{{value * with_values}}}"
            items = [braces(field, with_values, longer) for field in x.operands]
            return f"{{{', '.join(items + ['jaxkern::AnyField{}'] * (x is longer))}}}"

        too_few = (f"requires {{ P{braces(argument, False, x)}; }}" for x in _structs(argument))
        concept = f"JaxkernFits{len(self.concepts)}"
        self.concepts.append(
            f"template <class P> concept {concept} = requires {{ P{braces(argument, False)}; }} &&"
            f" (!__is_aggregate(P) || !({' || '.join(too_few)}));"
        )
        requirement = "a struct with exactly those fields, of types that suit them"
        return f"{to}{braces(argument, True)}", f"{concept}<{to}>", requirement

    def _field(self, field: Expression) -> tuple[str, str]:
        """A type that converts only to what suits the field, and what it is made from."""
        if self.is_operand(field):
            pointer, slot = self.pointer_to(field.name or "")
            element, is_scalar = element_type(self._instance, slot), str(not slot.core).lower()
            return f"ArrayField<{element}, {is_scalar}>", pointer
        if field.name and field.name not in self._values:
            return "PointerField", "jaxkern::stream()" if field.name == "stream" else "nullptr"
        value = field.evaluate(self._values)
        if isinstance(value, float):
            return "FloatField", repr(value)
        return f"IntegerField<{_BYTES[_smallest_type(field, value)]}>", self._number(value)


def _structs(argument: Expression) -> Iterator[Expression]:
    if argument.is_struct:
        yield argument
        for field in argument.operands:
            yield from _structs(field)


def _smallest_type(argument: Expression, value: Constant) -> str:
    """A size needs an int even while it is small, so that a larger one compiles alike."""
    if isinstance(value, bool) or (not argument.names() and 0 <= value <= 1):
        return "bool"
    if not argument.names() and abs(value) < 2**7:
        return "int8_t"
    return "int" if abs(value) < 2**31 else "int64_t"
