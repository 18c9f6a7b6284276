"""What `module.kernel` was told, checked against the source as far as Python can."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._custom import checks
from jaxkern._jit import launch, outline
from jaxkern._jit.source import Source
from jaxkern._primitive.signature import Slot, parse_slots

Constant = bool | int | float
Constants = tuple[tuple[str, Constant], ...]
Extent = int | Sequence[int] | Callable[[Any], int | Sequence[int]]

_GRID_SYNC = re.compile(
    r"this_grid\(\)\s*(\.sync\b|\))|(\w+)\s*=[\w:\s]*this_grid\(\)(?s:.*)(\b\2\.sync\b|sync\(\2\))"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """A kernel, before its dtypes and sizes are known.

    Attributes:
      function: its name in C++, without `template_arguments`.
      in_source: its declaration in the source, unless a macro makes it.
      candidates: the choices of constants. There is one, unless the kernel is tuned.
      in_place: for an output, the input whose values it starts with.
    """

    source: Source
    function: str
    template_arguments: str
    in_source: outline.Declaration | None
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    arguments: tuple[str, ...]
    grid: Extent
    block: Extent
    shared_bytes: int | Callable[[Any], int]
    candidates: tuple[Constants, ...]
    zeroed: frozenset[str]
    in_place: Mapping[str, str]

    @property
    def size_names(self) -> list[str]:
        return size_names(self.inputs + self.outputs)

    @property
    def is_generic(self) -> bool:
        """Whether it is a template on T."""
        return "T" in outline.IDENTIFIER.findall(self.template_arguments)

    @property
    def code(self) -> str:
        return self.source.code_of(self.function.rpartition("::")[2])


def size_names(slots: Iterable[Slot]) -> list[str]:
    return list(dict.fromkeys(axis for slot in slots for axis in slot.core if not axis.isdigit()))


def constant(caller: str, name: str, value: Any) -> Constant:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Constant):
        raise TypeError(
            f"{caller}: {name} must be an int, a float or a bool that is known while tracing, "
            f"got {type(value).__name__}"
        )
    if not (np.isfinite(value) if isinstance(value, float) else -(2**63) < value < 2**63):
        raise ValueError(f"{caller}: {name} must be finite and fit 64 bits, got {value}")
    return value


def declare(
    source: Source,
    name: str,
    signature: str,
    *,
    constants: Mapping[str, Any] | None,
    tune: Sequence[Mapping[str, Any]] | None,
    arguments: str | Sequence[str] | None,
    zeroed: Iterable[str],
    in_place: Mapping[str, str] | None,
    **geometry: Any,
) -> Declaration:
    function, bracket, rest = (part.strip() for part in name.partition("<"))
    in_source = checks.function(source, function, is_kernel=True)
    if in_source and in_source.is_template != bool(bracket):
        advice = f"as in '{function}<T>'" if in_source.is_template else f"just '{function}'"
        raise ValueError(f"{name} does not match `{in_source.head}`; write it {advice}")
    inputs, outputs = _slots(function, signature)
    candidates = _candidates(function, constants or {}, tune)
    in_place, zeroed = dict(in_place or {}), frozenset(checks.as_list(zeroed))
    _check_initial_values(function, inputs, outputs, zeroed, in_place)

    operands, sizes = [slot.name for slot in inputs + outputs], size_names(inputs + outputs)
    constant_names = [key for key, _ in candidates[0]]
    settable = [size for size in sizes if size not in size_names(inputs)]
    names = [*operands, *sizes, *(key for key in constant_names if key not in settable)]
    if repeated := sorted({word for word in names if names.count(word) > 1}):
        raise ValueError(f"{function}: operands, sizes and constants share the names {repeated}")
    if varying := [s for s in settable if len({dict(c).get(s) for c in candidates}) > 1]:
        raise ValueError(f"{function}: tune may not change {varying}, which shape the outputs")

    if arguments is None:
        order = [*operands, *sizes]
        if in_source and len(in_source.parameters or ()) != len(order):
            order = [word for word in order if word not in in_place]
    else:
        order = ",".join(checks.as_list(arguments)).replace(",", " ").split()
    if unknown := [word for word in order if word not in names]:
        raise ValueError(f"{function}: arguments has {unknown}, but the names are {names}")
    if in_source and len(in_source.parameters or ()) != len(order) and "..." not in in_source.head:
        raise TypeError(
            f"{function} would get the arguments ({', '.join(order)}), but it is declared as "
            f"`{in_source.head}`; list what it takes, in its own order, in arguments="
        )
    if unwritten := [s.name for s in outputs if {s.name, in_place.get(s.name)}.isdisjoint(order)]:
        raise ValueError(f"{function}: arguments lacks the outputs {unwritten}")

    declaration = Declaration(
        source,
        function,
        bracket + rest,
        in_source,
        inputs,
        outputs,
        tuple(order),
        candidates=candidates,
        zeroed=zeroed,
        in_place=in_place,
        **geometry,
    )
    if _GRID_SYNC.search(declaration.code):
        raise ValueError(f"{function} synchronises the whole grid; split it into two kernels there")
    return declaration


def _slots(caller: str, signature: str) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    before, arrow, after = checks.text(caller, "the signature", signature).partition("->")
    try:
        inputs, outputs = parse_slots(before), parse_slots(after)
        if not arrow or not outputs:
            raise ValueError("expected '->' and one or more outputs")
        for slot in inputs + outputs:
            if not all(re.fullmatch(r"[0-9]+|[A-Za-z_]\w*", word, re.ASCII) for word in slot.core):
                raise ValueError(f"each size of {slot.name} must be a name or a number")
            if slot.dtype:
                launch.cpp_type(jnp.dtype(slot.dtype))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{caller}: in the signature {signature!r}, {error}") from None
    return inputs, outputs


def _candidates(
    caller: str, constants: Mapping[str, Any], tune: Sequence[Mapping[str, Any]] | None
) -> tuple[Constants, ...]:
    if tune is not None and (isinstance(tune, Mapping) or not tune):
        raise ValueError(f"{caller}: tune must be a list of one or more dicts, got {tune!r}")
    merged = [{**constants, **choice} for choice in tune or [{}]]
    if any(choice.keys() != merged[0].keys() for choice in merged):
        raise ValueError(f"{caller}: every candidate in tune must set the same constants")
    if bad := [key for key in merged[0] if not str(key).isidentifier() or key == "T"]:
        raise ValueError(f"{caller}: constants need C++ names other than T, got {bad}")
    return tuple(
        tuple((key, constant(caller, key, choice[key])) for key in sorted(choice))
        for choice in merged
    )


def _check_initial_values(
    caller: str,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    zeroed: frozenset[str],
    in_place: Mapping[str, str],
) -> None:
    by_input, by_output = ({slot.name: slot for slot in slots} for slots in (inputs, outputs))
    if unknown := sorted((zeroed | in_place.keys()) - by_output.keys()):
        raise ValueError(f"{caller}: zeroed and in_place name outputs, and {unknown} are not any")
    for output, source in in_place.items():
        if source not in by_input:
            raise ValueError(
                f"{caller}: in_place maps outputs to inputs, and {source!r} is not one"
            )
        if dataclasses.replace(by_input[source], name=output) != by_output[output]:
            raise ValueError(
                f"{caller}: in_place needs the same sizes and dtype for {output} and {source}"
            )
        if output in zeroed or list(in_place.values()).count(source) > 1:
            raise ValueError(f"{caller}: {output} can start as zeros, or as an input of its own")
