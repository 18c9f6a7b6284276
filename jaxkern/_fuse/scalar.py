"""Translates a JAX function of scalars into C++, for a kernel template to call in its inner loop.

The result is a struct:

    static constexpr int kReads;
    static constexpr int array_of(int read);
    static void run(arrays, const float* tangents, int* offsets, scalars..., results&...);

`arrays.get<T>(i)` must give the i-th array that the function indexes with `[]`. To differentiate in
such an array, the function is also given a tangent of it, which is never stored. Each place that
loads from that tangent is a *read*. Read r loads `tangents[r]`, and reports its element in
`offsets[r]`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._fuse import arrays, cpp, importer, ir
from jaxkern._fuse.builder import Indices, ravel
from jaxkern._fuse.ir import Buffer, Space
from jaxkern._fuse.layout import Layout
from jaxkern._fuse.lowering import Lowering
from jaxkern._fuse.passes import branches, dead_code, memory
from jaxkern._fuse.render import Renderer

_MAX_STATEMENTS = 400  # A kernel unrolls the function for dozens of elements.
_MAX_READS = 8  # Each takes registers in a kernel's gradient.
_FLOAT = np.dtype(np.float32)

Type = jax.ShapeDtypeStruct


class Untranslatable(Exception):
    """Its message completes a sentence after "because"."""


@dataclasses.dataclass(frozen=True)
class _Read:
    array: int
    tangent: Buffer
    offset: Buffer


def translate(
    name: str,
    function: Callable[..., Sequence[jax.Array]],
    array_types: Sequence[Type],
    differentiated: Sequence[int],
    scalar_types: Sequence[Type],
) -> str:
    """The struct `name`, for `function(arrays, tangents, *scalars)`.

    `tangents` has one float32 array for each of the arrays at the positions `differentiated`.
    """
    tangent_types = [Type(array_types[i].shape, _FLOAT) for i in differentiated]
    try:
        closed = jax.make_jaxpr(function)(list(array_types), tangent_types, *scalar_types)
        region, callbacks = importer.graph_of(closed)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Untranslatable(str(error).partition("\n")[0].removeprefix("fuse: ")) from error
    if callbacks:
        raise Untranslatable("it calls back to Python")

    # Only a single element is worth holding in a register. A table is read where it is indexed.
    lowering = Lowering(Layout(lanes=1, max_replicated=1))
    builder = lowering.builder
    reads: dict[tuple[int, ir.Index], _Read] = {}

    def tangent_of(array: int) -> arrays.Array:
        shape = array_types[array].shape

        def element(indices: Indices) -> ir.Scalar:
            offset = ravel(indices, shape)
            new = _Read(array, Buffer((), _FLOAT, Space.INPUT), Buffer((), ir.INT, Space.OUTPUT))
            read = reads.setdefault((array, offset), new)
            builder.store(read.offset, builder.to_scalar(offset))
            return builder.load(read.tangent)

        return arrays.Array(shape, _FLOAT, element, cost=1)

    tables, scalars = (
        [Buffer(x.shape, np.dtype(x.dtype), Space.INPUT) for x in types]
        for types in (array_types, scalar_types)
    )
    arguments = [
        *(arrays.stored(builder, x, x.shape) for x in tables),
        *map(tangent_of, differentiated),
        *(arrays.stored(builder, x, ()) for x in scalars),
    ]
    results = lowering.lower(region, dict(zip(region.arguments, arguments, strict=True)))
    outputs = [Buffer((), x.dtype, Space.OUTPUT) for x in results]
    for x, output in zip(results, outputs, strict=True):
        lowering.store(x, output)

    offsets = [read.offset for read in reads.values()]
    code = ir.Kernel(1, 0, tables + scalars, outputs + offsets, builder.prologue, builder.body)
    dead_code.eliminate(code)
    memory.promote_to_registers(code)
    branches.merge(code)
    _check_is_short(code, len(reads))
    return "\n".join(_struct(name, code, tables, scalars, outputs, list(reads.values())))


def _check_is_short(code: ir.Kernel, reads: int) -> None:
    statements = list(ir.walk(code.body))
    if any(isinstance(statement, ir.Loop) for statement in statements):
        raise Untranslatable("it has a loop, or works on whole arrays")
    if any(access.buffer.space == Space.UNPLACED for access in ir.accesses(code.body)):
        raise Untranslatable("it indexes an array that it computes from its arguments")
    if len(statements) > _MAX_STATEMENTS:
        raise Untranslatable(f"it has over {_MAX_STATEMENTS} operations")
    if reads > _MAX_READS:
        raise Untranslatable(f"it reads over {_MAX_READS} elements that need a derivative")


def _struct(
    name: str,
    code: ir.Kernel,
    tables: Sequence[Buffer],
    scalars: Sequence[Buffer],
    outputs: Sequence[Buffer],
    reads: Sequence[_Read],
) -> Iterator[str]:
    names: dict[Buffer, Any] = {x: f"array{i}" for i, x in enumerate(tables)}
    names |= {x: f"(&scalar{i})" for i, x in enumerate(scalars)}
    names |= {x: f"(&result{i})" for i, x in enumerate(outputs)}
    for i, read in enumerate(reads):
        names |= {read.tangent: f"(tangents + {i})", read.offset: f"(offsets + {i})"}

    used = dict.fromkeys(access.buffer for access in ir.accesses(code.body))
    for i, constant in enumerate(x for x in used if x.space == Space.TABLE):
        names[constant] = f"k{name}Table{i}"
        yield cpp.table(names[constant], constant.contents, constant.dtype)
    parameters = [f"{cpp.stored_type(x.dtype)} scalar{i}" for i, x in enumerate(scalars)]
    parameters += [f"{cpp.stored_type(x.dtype)}& result{i}" for i, x in enumerate(outputs)]
    choices = "".join(f"read == {i} ? {read.array} : " for i, read in enumerate(reads))
    yield f"struct {name} {{"
    yield f"  static constexpr int kReads = {len(reads)};"
    yield f"  __device__ static constexpr int array_of(int read) {{ return {choices}0; }}"
    yield "  template <class Arrays>"
    yield "  __device__ __forceinline__ static void run("
    yield f"      Arrays arrays, const float* tangents, int* offsets, {', '.join(parameters)}) {{"
    for i, x in enumerate(tables):
        element = cpp.stored_type(x.dtype)
        yield f"    const auto array{i} = arrays.template get<{element}>({i});"
    yield from (f"    {line}" for line in Renderer(code, names, {}, {}).lines(code.body))
    yield "  }"
    yield "};"
