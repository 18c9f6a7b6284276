"""Writes the IR as C++ for include/jaxkern/autodiff/. Both modes run forward with this."""

import dataclasses
import itertools
import math
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.builder import raw
from jaxkern._custom.autodiff.ir import TRUE, Access, Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.objects import MemoryObject

Lines = Iterable[str]

_FLOATS = {"f16": "__half", "bf16": "__nv_bfloat16", "f32": "float", "f64": "double"}


def name(x: Value) -> str:
    if x.constant is not None:
        return f"{x.constant:#x}ull" if x.constant > 9 else str(x.constant)
    return x.text or f"v{x.number}"


def derivative(x: Value, slot: int) -> str:
    return f"d{x.number}_{slot}"


def type_of(x: Value) -> str:
    return "bool" if x.bits == 1 else raw(x)


def typed(x: Value, type_name: str) -> str:
    """16-bit floats are computed as floats."""
    if type_name not in _FLOATS:
        return (
            name(x)
            if type_name == raw(x) and x.source
            else f"{type_name.replace('pred', 'bool')}({name(x)})"
        )
    if x.constant is not None and type_name in ("f32", "f64"):
        code = "f" if type_name == "f32" else "d"
        (number,) = struct.unpack(f"<{code}", x.constant.to_bytes(struct.calcsize(code), "little"))
        if math.isfinite(number):
            return f"({number!r}{'f' * (code == 'f')})"
    value = f"from_bits<{_FLOATS[type_name]}>({name(x)})"
    return f"float({value})" if "16" in type_name else value


def filled(template: str, statement: Statement) -> str:
    operands = map(typed, statement.operands, statement.types)
    return template.format(
        *operands, r=statement.result and typed(statement.result, statement.types[-1])
    )


def offset_of(statement: Statement, extra: int = 0) -> str:
    """In bytes, from the start of the object."""
    assert statement.access
    target, base = statement.target, name(statement.operands[0])
    start = f"s32({base})" if target.is_on_chip else f"s64({base})"
    return f"{start} + {statement.access.offset + extra - target.address}"


def element(statement: Statement, type_name: str = "") -> str:
    access = statement.access
    assert access
    type_name = type_name or f"u{8 * access.width}"
    if not access.alignment:
        return f"at<{type_name}>({access.target.name}, {offset_of(statement)})"
    start = offset_of(statement, access.lead - access.offset)
    vector = f"aligned<{access.alignment}>({access.target.name}, {start})"
    return f"at<{type_name}>({vector}, {access.offset - access.lead})"


def shadow_of(target: MemoryObject) -> str:
    """The array of its derivatives."""
    return f"d_{target.name}"


def marks_of(target: MemoryObject) -> str:
    """The bits that say which of its cotangents are taken."""
    return f"taken_{target.name}"


def shadow_offset(statement: Statement, slot: int, activity: Activity) -> str:
    """Of the granule that has this slot of an access."""
    access: Access | None = statement.access
    assert access
    granule = activity.granules[access.target]
    if access.width < granule:
        return f"({offset_of(statement)}) & -{granule}"
    return offset_of(statement, 2 * slot + 2 - granule)


def shadow(statement: Statement, slot: int, activity: Activity) -> str:
    granule, array = activity.granules[statement.target], shadow_of(statement.target)
    return f"shadow<{granule}>({array}, {shadow_offset(statement, slot, activity)})"


def primal(statement: Statement) -> str:
    """The statement as the kernel itself runs it."""
    result, kind, operands = statement.result, statement.kind, statement.operands
    if kind == Kind.STORE:
        return f"{element(statement)} = {name(operands[1])};"
    if kind in (Kind.ATOMIC_ADD, Kind.ATOMIC):
        own = statement.types[1]
        seen_as = _FLOATS.get(
            own, own.replace("s64", "u64") if statement.template == "atomicAdd" else own
        )
        term = f"{seen_as}({typed(operands[1], own)})"
        return f"{statement.template}(&{element(statement, seen_as)}, {term});"
    if kind == Kind.LOAD:
        value = element(statement)
    elif kind == Kind.BARRIER and result:
        value = f"__syncthreads_count({name(operands[0])})"
    elif kind == Kind.BARRIER:
        value = f"attend({name(operands[0])}, has_ended, failed)" if operands else "__syncthreads()"
    elif kind == Kind.SHUFFLE:
        value = f"shuffle<{statement.template}>({', '.join(map(typed, operands, statement.types))})"
    else:
        value = filled(statement.template, statement)
    if result and (float_type := _FLOATS.get(statement.types[-1])):
        value = (
            f"to_bits({float_type}({value}))"
            if "16" not in statement.types[-1]
            else f"to_bits({float_type}(float({value})))"
        )
    return f"{name(result)} = {value};" if result else f"{value};"


def block(head: str, lines: Lines) -> Iterator[str]:
    yield f"{head} {{".lstrip()
    yield from (f"  {line}" for line in lines)
    yield "}"


def guarded(guard: Value, lines: Lines) -> Lines:
    lines = list(lines)
    return lines if guard is TRUE or not lines else block(f"if ({name(guard)})", lines)


def declarations(variables: Iterable[tuple[str, str]]) -> Iterator[str]:
    """From the type and the name of each."""
    for type_name, group in itertools.groupby(sorted(variables), lambda pair: pair[0]):
        names = [f"{variable} = 0" for _, variable in group]
        yield from (f"{type_name} {', '.join(names[i : i + 8])};" for i in range(0, len(names), 8))


def defined_in(body: Sequence[Item]) -> Iterator[Value]:
    for item in body:
        yield from item.results if isinstance(item, Loop) else filter(None, [item.result])


def renumbered(text: str) -> str:
    """With variables counted from 0, so that equal kernels have equal texts."""
    numbers: dict[str, int] = {}
    return re.sub(
        r"\b([vdc])(\d+)", lambda m: f"{m[1]}{numbers.setdefault(m[2], len(numbers))}", text
    )


@dataclasses.dataclass(frozen=True)
class Sweep:
    """
    Attributes:
      kept: the statements and loops to run.
      variables: the type and name of each variable that stands for a value, if any does.
      run: the code for consecutive statements with one guard.
      before: more declarations for a loop's body, or with None for the kernel's.
      after: the code that ends each of a loop's iterations.
      entering: the code before a loop, once its carries have their first values.
    """

    kept: Collection[Value | Item]
    variables: Callable[[Value], list[tuple[str, str]]]
    run: Callable[[list[Statement]], Lines]
    before: Callable[[Loop | None], Lines] = lambda loop: ()
    after: Callable[[Loop], Lines] = lambda loop: ()
    entering: Callable[[Loop], Lines] = lambda loop: ()

    def lines(self, body: Sequence[Item]) -> Iterator[str]:
        yield from declarations(pair for x in defined_in(body) for pair in self.variables(x))
        kept = (item for item in body if item in self.kept)
        for (guard, is_loop), items in itertools.groupby(
            kept, lambda x: (x.guard, isinstance(x, Loop))
        ):
            if is_loop:
                yield from guarded(guard, (line for x in items for line in self._loop(x)))  # type: ignore[arg-type]
            else:
                yield from guarded(guard, self.run(list(items)))  # type: ignore[arg-type]

    def _copies(self, target: Value, source: Value) -> Iterator[tuple[str, str, str]]:
        """The type, the variable and what it gets. A derivative that the source lacks is 0."""
        own = {variable for _, variable in self.variables(source)}
        for type_name, variable in self.variables(target):
            given = variable.replace(str(target.number), str(source.number), 1)
            is_primal = variable == name(target)
            yield type_name, variable, name(source) if is_primal else given if given in own else "0"

    def iteration(self, loop: Loop, may_end: bool = True) -> Iterator[str]:
        yield from self.before(loop)
        yield from self.lines(loop.body)
        yield from self.after(loop)
        if may_end:
            results = (
                c for outer, inner in loop.results.items() for c in self._copies(outer, inner)
            )
            ending = [f"{variable} = {given};" for _, variable, given in results]
            yield from block(f"if (!{name(loop.repeats)})", [*ending, "break;"])
        carried = [c for x, (_, later) in loop.carries.items() for c in self._copies(x, later)]
        yield from (
            f"const {kind} next_{i} = {given};" for i, (kind, _, given) in enumerate(carried)
        )
        yield from (f"{variable} = next_{i};" for i, (_, variable, _) in enumerate(carried))

    def _loop(self, loop: Loop) -> Iterator[str]:
        for carry, (first, _) in loop.carries.items():
            yield from (
                f"{kind} {variable} = {given};"
                for kind, variable, given in self._copies(carry, first)
            )
        yield from self.entering(loop)
        counter = name(loop.counter)
        yield from block(f"for (u32 {counter} = 0;; ++{counter})", self.iteration(loop))


def primal_variables(kept: Collection[Value | Item]) -> Callable[[Value], list[tuple[str, str]]]:
    return lambda x: (
        [(type_of(x), name(x))]
        if x in kept or (isinstance(x.source, Statement) and x.source in kept)
        else []
    )
