"""The C++ that is being written, and arrays as functions from an index to one of its scalars.

A small array is worked out at once, into registers. A large one, such as a series over a scan's
steps, is worked out again wherever an element is needed, unless it is stored.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._jit.launch import cpp_type

SMALL = 256  # Scalars: as many as a thread has registers.
_FEW = 16  # Choosing among so few is faster than indexing local memory.
_MOST_LINES = 50_000  # More take minutes to compile.


class Unfit(Exception):
    """Why an equation cannot run in a thread. The translator adds where it is."""

    place = ""


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def kind_of(dtype: Any) -> str:
    """b, i, f, c or k, for a random key."""
    if is_key(dtype):
        return "k"
    return "f" if jnp.issubdtype(dtype, jnp.floating) else dtype.kind.replace("u", "i")


def stored_type(dtype: Any) -> str:
    if is_key(dtype):
        if str(dtype) != "key<fry>":
            raise Unfit(f"only Threefry keys are translated, not {dtype}")
        return "uint64_t"
    if dtype.kind == "c":
        return f"lax::Complex<{cpp_type(jnp.finfo(dtype).dtype)}>"
    try:
        return cpp_type(dtype)
    except TypeError:
        raise Unfit(f"it has the dtype {dtype}") from None


def scalar_type(dtype: Any) -> str:
    """16-bit floats are held as floats, and rounded after each operation."""
    stored = stored_type(dtype)
    return "float" if stored.startswith("__") else stored


def literal(value: Any, dtype: Any) -> str:
    value = np.asarray(value, dtype)
    if dtype.kind == "c":
        parts = (literal(part, part.dtype) for part in (value.real, value.imag))
        return f"{scalar_type(dtype)}({', '.join(parts)})"
    if kind_of(dtype) != "f":
        return f"{scalar_type(dtype)}({int(value) % 2**64}ull)"
    number = float(value)
    if math.isfinite(number):
        return f"({number.hex()}{'f' * (dtype.itemsize < 8)})"
    return f"{scalar_type(dtype)}({'-' * (number < 0)}{'NAN' if number != number else 'INFINITY'})"


@dataclasses.dataclass(frozen=True)
class Dynamic:
    """An index, or a condition, that is known only when the kernel runs. It mixes with ints."""

    code: "Code"
    name: str

    def __str__(self) -> str:
        return self.name

    def _with(self, text: str) -> "Dynamic":
        return Dynamic(self.code, self.code.named("int", text))

    def __add__(self, other: Any) -> "Dynamic":
        return self if other == 0 else self._with(f"{self} + {other}")

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else 0 if other == 0 else self._with(f"{self} * {other}")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Dynamic":
        return self if other == 0 else self._with(f"{self} - {other}")

    def __rsub__(self, other: Any) -> "Dynamic":
        return self._with(f"{other} - {self}")

    def __floordiv__(self, other: int) -> "Dynamic":
        return self if other == 1 else self._with(f"{self} / {other}")

    def __mod__(self, other: int) -> Any:
        return 0 if other == 1 else self._with(f"{self} % {other}")


Index = tuple[Any, ...]  # Of ints and Dynamics.
Condition = bool | str


def clip(i: Any, high: int) -> Any:
    if isinstance(i, Dynamic):
        return i._with(f"lax::clip({i}, {high})") if high else 0
    return min(max(int(i), 0), high)


def equal(a: Any, b: Any) -> Condition:
    return f"{a} == {b}" if a != b and Dynamic in (type(a), type(b)) else bool(a == b)


def every(conditions: Any) -> Condition:
    open_ones = [condition for condition in conditions if condition is not True]
    return False not in open_ones and (" && ".join(open_ones) or True)


def ravel(index: Index, shape: Sequence[int]) -> Any:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tables: list[str] = []
        self.scratch: list[Storage] = []
        self.most_elements = SMALL  # That one loop over an array may visit.
        self._scopes: list[dict[Any, Any]] = [{}]
        self._names = 0

    def emit(self, line: str) -> None:
        if len(self.lines) > _MOST_LINES:
            raise Unfit(f"one thread would have over {_MOST_LINES} operations; use smaller arrays")
        self.lines.append("  " * len(self._scopes) + line)

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gave for `key`, if that is still in scope."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def named(self, cpp: str, expression: str) -> str:
        def declare() -> str:
            name = self.fresh("v")
            self.emit(f"const {cpp} {name} = {expression};")
            return name

        return self.remembered((cpp, expression), declare)

    def scalar(self, dtype: Any, expression: str) -> str:
        if stored_type(dtype) != scalar_type(dtype):
            expression = f"float({stored_type(dtype)}({expression}))"
        return self.named(scalar_type(dtype), expression)

    def choose(
        self, dtype: Any, condition: Condition, yes: Callable[[], str], no: Callable[[], str]
    ) -> str:
        if isinstance(condition, bool):
            return yes() if condition else no()
        return self.named(scalar_type(dtype), f"{condition} ? {yes()} : {no()}")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.emit(f"{head} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.emit("}")

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[Dynamic]:
        """A short loop is unrolled whole, and a short body enough for its loads to overlap."""
        i, start = self.fresh("i"), len(self.lines)
        with self.block(f"for (int {i} = 0; {i} < {count}; ++{i})"):
            yield Dynamic(self, i)
        body = self.lines[start + 1 :]
        is_short = len(body) < 600 and not any("for (" in line for line in body)
        times = 1 if not is_short else count if 0 < count * len(body) < 600 else 4
        self.lines.insert(start, f"#pragma unroll {times}")

    def each(self, shape: Sequence[int], most_unrolled: int = SMALL) -> Iterator[Index]:
        """Every index. Those of a large shape come from loops, which end when this does."""
        size = math.prod(shape)
        if size <= most_unrolled:
            yield from np.ndindex(*shape)
            return
        if size > self.most_elements:
            raise Unfit(
                f"an array of shape {tuple(shape)} is too large for a thread; "
                "put its long axes under vmap, outside fuse"
            )
        with self.loop(shape[0]) as i:
            for rest in self.each(shape[1:], _FEW):
                yield (i, *rest)


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    code: Code
    shape: tuple[int, ...]
    dtype: Any
    element: Callable[[Index], str]
    storage: "Storage | None" = None  # If it is the whole of one.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Sequence[Any]) -> str:
        at = tuple(0 if size == 1 else i for i, size in zip(index, self.shape, strict=True))
        return self.code.remembered((self, at), lambda: self.element(at))

    def settled(self) -> "Array":
        """In registers, if it is small."""
        if self.size > SMALL:
            return self
        names = np.empty(self.shape, object)
        for index in np.ndindex(*self.shape):
            names[index] = self[index]
        return from_names(self.code, names, self.dtype)


def from_names(code: Code, names: np.ndarray, dtype: Any) -> Array:
    def element(index: Index) -> str:
        moving = [i for i in index if isinstance(i, Dynamic)]
        found: Any = names[tuple(slice(None) if isinstance(i, Dynamic) else i for i in index)]
        if not moving:
            return found
        place, (*others, last) = ravel(tuple(moving), found.shape), found.ravel()
        if found.size <= _FEW or set(others) == {last}:
            choices = "".join(f"{place} == {i} ? {x} : " for i, x in enumerate(others) if x != last)
            return code.named(scalar_type(dtype), choices + last)

        def declare() -> str:
            table = code.fresh("table")
            code.emit(f"const {scalar_type(dtype)} {table}[] = {{{', '.join(found.ravel())}}};")
            return table

        return code.named(
            scalar_type(dtype), f"{code.remembered((*others, last), declare)}[{place}]"
        )

    return Array(code, names.shape, dtype, element)


def constant(code: Code, value: Any, dtype: Any) -> Array:
    if is_key(dtype):
        with jax.ensure_compile_time_eval():
            words = np.asarray(jax.random.key_data(value), np.uint64)
        packed = constant(code, words[..., 0] << np.uint64(32) | words[..., 1], words.dtype)
        return dataclasses.replace(packed, dtype=dtype)
    values = np.asarray(value, dtype)
    names = np.array([literal(x, dtype) for x in values.ravel()], object).reshape(values.shape)
    if values.size <= _FEW:
        return from_names(code, names, dtype)
    table = code.fresh("constants")
    code.tables.append(
        f"__device__ const {scalar_type(dtype)} {table}[] = {{{', '.join(names.ravel())}}};"
    )
    return Array(
        code,
        values.shape,
        dtype,
        lambda i: code.named(scalar_type(dtype), f"{table}[{ravel(i, values.shape)}]"),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    """Memory, in which a thread's elements are `stride` apart.

    Reads are remembered, so within a block of code all writes must come before them or after.
    """

    code: Code
    name: str
    shape: tuple[int, ...]
    dtype: Any
    stride: str = ""

    @classmethod
    def new(cls, code: Code, aval: Any, is_global: bool = False) -> "Storage":
        """A local array if it is small. Else scratch, where neighbours' elements lie together."""
        if (size := math.prod(aval.shape)) >= 2**31:
            raise Unfit(f"an array of shape {aval.shape} is too large for a thread")
        if size <= SMALL and not is_global:
            local = cls(code, code.fresh("local"), aval.shape, aval.dtype)
            code.emit(f"{stored_type(aval.dtype)} {local.name}[{max(size, 1)}];")
            return local
        code.scratch.append(cls(code, code.fresh("series"), aval.shape, aval.dtype, " * items"))
        return code.scratch[-1]

    def place(self, index: Index) -> str:
        return f"{self.name}[{ravel(index, self.shape)}{self.stride}]"

    def read(self) -> Array:
        cpp = scalar_type(self.dtype)
        return Array(
            self.code,
            self.shape,
            self.dtype,
            lambda i: self.code.named(cpp, f"{cpp}({self.place(i)})"),
            self,
        )

    def write(self, source: Array, leading: Index = ()) -> None:
        for index in self.code.each(source.shape):
            value = source[index]
            self.code.emit(f"{self.place(leading + index)} = {stored_type(self.dtype)}({value});")
