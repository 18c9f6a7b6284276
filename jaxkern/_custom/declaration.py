"""What `module.kernel` or `module.function` was told, checked against the source."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxkern._custom import checks, expressions
from jaxkern._custom.expressions import Expression
from jaxkern._custom.symbols import redirected
from jaxkern._jit import launch, nvcc
from jaxkern._jit.cpp import outline
from jaxkern._jit.cpp.preprocessor import IDENTIFIER
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive.signature import Slot

Constant = bool | int | float
Constants = tuple[tuple[str, Constant], ...]
Extent = int | Sequence[int] | Callable[[Any], int | Sequence[int]]

_RUNS_ON_A_GPU = re.compile(
    r"<<<|\b(cuda[A-Z]|cub\b|thrust\b|cu(blas|fft|rand|solver|sparse)[A-Z])"
)
# A launch with no fourth argument, a copy that takes no stream, or Thrust with no policy.
_DEFAULT_STREAM = re.compile(
    r"<<<(?:[^,()]|\((?:[^()]|\([^()]*\))*\))*(?:,(?:[^,()]|\((?:[^()]|\([^()]*\))*\))*){1,2}>>>"
    r"|\bcudaMem(?:cpy|set)(?!\w*Async)\w*\s*\(|\bthrust::device\b"
)
_GRID_SYNC = re.compile(
    r"this_grid\(\)\s*(\.sync\b|\))|(\w+)\s*=[\w:\s]*this_grid\(\)(?s:.*)(\b\2\.sync\b|sync\(\2\))"
)


@dataclasses.dataclass(frozen=True)
class Pool:
    """Scratch for a derived gradient's stacks, which all items of a batch share.

    The launcher sizes the scratch `WORDS` and `COUNTERS`, and sets the constant `UNITS`.
    """

    WORDS: ClassVar = "pool_words"
    COUNTERS: ClassVar = "pool_counters"
    UNITS: ClassVar = "pool_units"

    unit_words: int
    min_units: int
    max_units: int

    def lengths(self, blocks: int) -> dict[str, int]:
        """The lengths of its scratch. The number of units is a power of two."""
        units = min(max(1 << (blocks - 1).bit_length(), self.min_units), self.max_units)
        return {self.WORDS: units * self.unit_words, self.COUNTERS: units + 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """A kernel or a host function, before its dtypes and sizes are known.

    Attributes:
      source: only what the function needs.
      function: its name in C++, without `template_arguments`.
      in_source: its declaration in the source, unless only the compiler can find it.
      symbols: what fills each of these variables.
      candidates: the choices of constants. There is one, unless the kernel is tuned.
      in_place: for an output, the input whose values it starts with.
    """

    source: Source
    function: str
    template_arguments: str
    in_source: outline.Declaration | None
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    scratch: tuple[Slot, ...]
    arguments: tuple[Expression, ...]
    symbols: Mapping[str, Expression]
    candidates: tuple[Constants, ...]
    zeroed: frozenset[str]
    in_place: Mapping[str, str]
    is_host_function: bool = False
    grid: Extent = 1
    block: Extent = 1
    shared_bytes: int | Callable[[Any], int] = 0
    stack_bytes: int | Callable[[Any], int] = 0
    pool: Pool | None = None

    @property
    def kind(self) -> str:
        return "function" if self.is_host_function else "kernel"

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.outputs + self.scratch

    @property
    def size_names(self) -> list[str]:
        return size_names(self.inputs + self.outputs, dict(self.candidates[0]))

    @property
    def is_generic(self) -> bool:
        """Whether it is a template on T."""
        return "T" in IDENTIFIER.findall(self.template_arguments)

    @property
    def code(self) -> str:
        return self.source.code

    @property
    def is_overloaded(self) -> bool:
        name = self.function.rpartition("::")[2]
        return (
            len(
                {
                    len(d.parameters)
                    for d in self.source.declarations
                    if d.parameters and name in d.names
                }
            )
            > 1
        )

    @property
    def runs_on_a_gpu(self) -> bool:
        return (
            not self.is_host_function
            or self._takes_stream
            or bool(_RUNS_ON_A_GPU.search(self.code))
        )

    @property
    def uses_default_stream(self) -> bool:
        """If any of a host function's work does, all of it must, to stay in order."""
        return not self._takes_stream or bool(_DEFAULT_STREAM.search(self.code))

    @property
    def _takes_stream(self) -> bool:
        return any("stream" in argument.names() for argument in self.arguments)

    def parameter(self, position: int) -> str | None:
        """As the source spells it."""
        parameters = self.in_source and self.in_source.parameters
        return parameters[position] if parameters and position < len(parameters) else None


def size_names(slots: Iterable[Slot], constants: Iterable[str] = ()) -> list[str]:
    """A constant counts as a size only where it is a whole axis."""
    sizes = (expressions.parse(axis) for slot in slots for axis in slot.core)
    names = (n for size in sizes for n in size.names() if size.name or n not in constants)
    return list(dict.fromkeys(names))


def constant(caller: str, name: str, value: Any) -> Constant:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Constant):
        raise TypeError(
            f"{caller}: {name} must be an int, a float or a bool that is known while tracing, "
            f"got {type(value).__name__}"
        )
    if not (np.isfinite(value) if isinstance(value, float) else -(2**63) <= value < 2**63):
        raise ValueError(f"{caller}: {name} must be finite and fit 64 bits, got {value}")
    return value


def declare(
    source: Source,
    name: str,
    signature: str,
    *,
    constants: Mapping[str, Any] | None = None,
    tune: Sequence[Mapping[str, Any]] | None = None,
    arguments: str | Sequence[str] | None = None,
    scratch: str = "",
    symbols: Mapping[str, str] | None = None,
    zeroed: Iterable[str] = (),
    in_place: Mapping[str, str] | None = None,
    is_host_function: bool = False,
    **geometry: Any,
) -> Declaration:
    function, bracket, rest = (part.strip() for part in name.partition("<"))
    in_source = checks.function(source, function, "host" if is_host_function else "kernel")
    if in_source and in_source.is_template != bool(bracket):
        advice = f"as in '{function}<T>'" if in_source.is_template else f"just '{function}'"
        raise ValueError(f"{name} does not match `{in_source.head}`; write it {advice}")
    if is_host_function:
        nvcc.check_options(source.options)
    before, arrow, after = checks.text(function, "the signature", signature).partition("->")
    where = f"{function}: in the signature {signature!r}"
    inputs, outputs = _slots(where, before), _slots(where, after)
    if not arrow or not outputs:
        raise ValueError(f"{where}, expected '->' and one or more outputs")
    temporaries = _slots(f"{function}: in scratch", checks.text(function, "scratch", scratch))
    candidates = _candidates(function, constants or {}, tune)
    in_place, zeroed = dict(in_place or {}), frozenset(checks.as_list(zeroed))
    _check_initial_values(function, inputs, outputs + temporaries, zeroed, in_place)

    operands = [slot.name for slot in inputs + outputs + temporaries]
    constant_names = [key for key, _ in candidates[0]]
    sizes = size_names(inputs + outputs, constant_names)
    settable = [size for size in sizes if not any(size in slot.core for slot in inputs)]
    numbers = [*sizes, *(key for key in constant_names if key not in settable)]
    names = operands + numbers
    if repeated := sorted({word for word in names if names.count(word) > 1}):
        raise ValueError(f"{function}: operands, sizes and constants share the names {repeated}")
    if varying := [s for s in settable if len({dict(c).get(s) for c in candidates}) > 1]:
        raise ValueError(f"{function}: tune may not change {varying}, which shape the outputs")
    if unknown := [size for size in size_names(temporaries) if size not in numbers]:
        raise ValueError(
            f"{function}: scratch has {unknown}, but the sizes and constants are {numbers}"
        )

    pointers = [*operands, "nullptr", "NULL", *["stream"] * is_host_function]
    filled = {
        variable: _arguments(f"{function}: symbols", text, pointers, numbers, is_single=True)[0]
        for variable, text in (symbols or {}).items()
    }
    in_symbols = {word for argument in filled.values() for word in argument.names()}
    if arguments is None:
        order = [word for word in [*operands, *sizes] if word not in in_symbols]
        if in_source and len(in_source.parameters or ()) != len(order):
            order = [word for word in order if word not in in_place]
        if in_source and is_host_function and "cudaStream_t" in "".join(in_source.parameters[-1:]):  # type: ignore[index]
            order.append("stream")
        passed = tuple(map(Expression, order))
    else:
        listed = (checks.text(function, "arguments", text) for text in checks.as_list(arguments))
        passed = _arguments(f"{function}: arguments", ",".join(listed), pointers, numbers)
    if in_source and len(in_source.parameters or ()) != len(passed) and "..." not in in_source.head:
        raise TypeError(
            f"{function} would get the arguments ({', '.join(map(str, passed))}), but it is "
            f"declared as `{in_source.head}`; list what it takes, in its own order, in arguments="
        )
    used = in_symbols.union(*(argument.names() for argument in passed))
    if unwritten := [s.name for s in outputs if used.isdisjoint({s.name, in_place.get(s.name)})]:
        raise ValueError(f"{function}: arguments lacks the outputs {unwritten}")

    source = source.needed_by(name, includes_host=is_host_function)
    if filled:
        source = redirected(function, source, {v: x.name in operands for v, x in filled.items()})
    if not is_host_function and _GRID_SYNC.search(source.code):
        raise ValueError(f"{function} synchronises the whole grid; split it into two kernels there")
    return Declaration(
        *(source, function, bracket + rest, in_source, inputs, outputs, temporaries),
        *(passed, filled, candidates, zeroed, in_place, is_host_function),
        **geometry,
    )


def _slots(where: str, text: str) -> tuple[Slot, ...]:
    try:
        slots = expressions.parse_slots(text)
        for slot in slots:
            if slot.dtype:
                launch.cpp_type(jnp.dtype(slot.dtype))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}, {error}") from None
    return slots


def _arguments(
    where: str, text: str, pointers: Sequence[str], numbers: Sequence[str], is_single: bool = False
) -> tuple[Expression, ...]:
    try:
        parsed = (expressions.parse(text),) if is_single else expressions.parse_list(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    names = [*pointers, *numbers, "true", "false"]
    if unknown := [word for argument in parsed for word in argument.names() if word not in names]:
        raise ValueError(f"{where} has {unknown}, but the names are {names}")
    for field in (field for argument in parsed for field in argument.fields()):
        if not field.name and not set(numbers).issuperset(field.names()):
            raise ValueError(
                f"{where}: {field} may compute only with the sizes and constants {numbers}"
            )
    return parsed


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
