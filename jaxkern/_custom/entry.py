"""Writes the entry that calls a user's kernel for each item of a batch."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from jaxkern._custom.declaration import Constant, Constants
from jaxkern._custom.instance import Instance
from jaxkern._jit import launch, outline
from jaxkern._jit.compiler import Program
from jaxkern._jit.launch import MAX_BLOCKS, Launch, Shape
from jaxkern._primitive.signature import Slot

_MAX_GRID_Y_OR_Z = 65535
_GRID_REGISTER = re.compile(r'"[^"\n]*%n?ctaid')
_EMULATED_RANK = 2  # Padding to this many batch axes lets one slow compile serve most batches.


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One of the entry's arrays. Items lie `pitch` elements apart."""

    slot: Slot
    batch: Shape
    pitch: int
    is_result: bool


def plan(
    instance: Instance, constants: Constants, platform: str, buffers: Sequence[Buffer]
) -> Launch:
    declaration, geometry = instance.declaration, instance.geometry(constants)
    extents, strides = launch.collapse(buffers[-1].batch, [buffer.batch for buffer in buffers])
    items, blocks = math.prod(extents), math.prod(geometry.grid)
    if items * blocks > MAX_BLOCKS:
        raise ValueError(
            f"{declaration.function}: {items} items of {blocks} blocks are more than the "
            f"{MAX_BLOCKS} blocks of a launch; split the batch"
        )
    padding = max(_EMULATED_RANK - len(extents), 0) if platform == "cpu" else 0
    numbers = [*extents, *[1] * padding]
    rank = len(numbers)
    for buffer, own_strides in zip(buffers, strides, strict=True):
        numbers += [stride * buffer.pitch for stride in (*own_strides, *[0] * padding)]

    values, prologue, grid = instance.values(constants), [], geometry.grid
    if platform == "cuda" and (items > 1 or max(grid[1:]) > _MAX_GRID_Y_OR_Z):
        if any(_GRID_REGISTER.search(file.text) for file in declaration.source.files):
            raise ValueError(
                f"{declaration.function}: a batch or a very tall grid is launched along x, which "
                "%ctaid and %nctaid in inline PTX would show; use blockIdx and gridDim"
            )
        prologue.append(f"#define JAXKERN_GRID {', '.join(map(str, grid))}")
        grid, items = (items * blocks, 1, 1), 1
    if instance.depth:
        prologue.append("#define JAXKERN_DUAL")

    arguments, conditions = [], []
    for position, name in enumerate(declaration.arguments):
        parameter = f"jaxkern::ParameterType<{position}, Kernel>"
        if name in values:
            argument, condition, requirement = _number(parameter, values[name], len(numbers))
            numbers += [] if isinstance(values[name], float) else [int(values[name])]
        else:
            argument, condition, requirement = _array(instance, parameter, name, buffers, rank)
        declared = declaration.in_source and declaration.in_source.parameters
        spelled = declared[position : position + 1] if declared else ()
        which = f"'{' '.join(spelled[0].split())}'" if spelled else f"parameter {position + 1}"
        arguments.append(argument)
        conditions.append((condition, f"{which} gets {name}, so it must be {requirement}"))
    count = f"it must take {len(arguments)} parameters: {', '.join(declaration.arguments)}"
    conditions.insert(0, (f"jaxkern::Takes<Kernel, {len(arguments)}>", count))

    numbers = numbers or [0]
    macros = _macros(instance, constants)
    symbol = f"jaxkern_{declaration.function.replace('::', '_')}{'_jvp' * instance.depth}"
    kernel = f"::{declaration.function}{_template_arguments(instance, values)}"
    bounds = _launch_bounds(instance, math.prod(geometry.block)) if platform == "cuda" else "1"
    parameters = [
        f"{_element(instance, b.slot)}* array{i}"
        if b.is_result
        else f"const {_element(instance, b.slot)}* __restrict__ array{i}"
        for i, b in enumerate(buffers)
    ]
    advice = "; see the signature and arguments="
    lines = [
        "#include <jaxkern/entry.h>",
        *(f"#define {name} {value}" for name, value in macros.items()),
        '#include "0.cuh"',
        *(
            f'static_assert({name} == {value}, "jaxkern: the source defines {name} too; '
            f'put that inside #ifndef {name}");\n#undef {name}'
            for name, value in macros.items()
        ),
        f"JAXKERN_ENTRY({bounds}) {symbol}({', '.join(parameters)},",
        f"    const jaxkern::Numbers<{len(numbers)}> numbers) {{",
        f"  using Kernel = decltype(&{kernel});",
        *(
            f'  static_assert({condition}, "jaxkern: {text}{advice}");'
            for condition, text in conditions
        ),
        f"  const jaxkern::Item<{rank}> item(numbers.at);",
        f"  {kernel}({', '.join(arguments)});",
        "}",
    ]
    program = Program(
        declaration.source,
        declaration.function,
        "\n".join(prologue),
        "\n".join(lines),
        symbol,
        len(buffers),
        len(numbers),
        hint=f"The constants {', '.join(macros)} are macros here.\n" if macros else "",
    )
    return Launch(program, grid, geometry.block, numbers, items, geometry.shared_bytes)


def _element(instance: Instance, slot: Slot | None) -> str:
    """The C++ type of a slot's elements, or T."""
    if slot and slot.dtype:
        return launch.cpp_type(slot.dtype)
    depth = instance.depth
    return f"{'jaxkern::Dual<' * depth}{launch.cpp_type(instance.dtype)}{'>' * depth}"


def _literal(value: Constant) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"({value!r})" if value < 0 else repr(value)


def _template_arguments(instance: Instance, values: dict[str, Constant]) -> str:
    known = {name: _literal(value) for name, value in values.items()}
    known["T"] = _element(instance, None)
    text = instance.declaration.template_arguments
    return outline.IDENTIFIER.sub(lambda word: known.get(word[0], word[0]), text)


def _macros(instance: Instance, constants: Constants) -> dict[str, str]:
    """The constants that the source uses, and that reach it in no other way."""
    declaration = instance.declaration
    passed = [*outline.IDENTIFIER.findall(declaration.template_arguments), *declaration.arguments]
    return {
        name: _literal(value)
        for name, value in constants
        if name not in (*passed, *declaration.size_names)
        and declaration.source.mentions(rf"\b{name}\b")
    }


def _launch_bounds(instance: Instance, threads: int) -> str:
    """The actual block size, so that its registers always fit, and the user's minimum of blocks."""
    in_source = instance.declaration.in_source
    blocks = in_source and re.search(r"__launch_bounds__\s*\([^,()]*,\s*(\d+)\s*\)", in_source.head)
    return f"{threads}, {blocks[1]}" if blocks else str(threads)


def _number(parameter: str, value: Constant, index: int) -> tuple[str, str, str]:
    """The C++ argument, a condition on its parameter's type, and that condition in words."""
    if isinstance(value, float):
        return f"{parameter}({value!r})", f"jaxkern::Holds<{parameter}, double>", "a float"
    smallest = "bool" if isinstance(value, bool) else "int" if abs(value) < 2**31 else "int64_t"
    condition = f"jaxkern::Integer<{parameter}> && sizeof({parameter}) >= sizeof({smallest})"
    return f"{parameter}(numbers.at[{index}])", condition, f"{smallest} or a wider integer"


def _array(
    instance: Instance, parameter: str, name: str, buffers: Sequence[Buffer], rank: int
) -> tuple[str, str, str]:
    written = {source: output for output, source in instance.declaration.in_place.items()}
    index = max(i for i, b in enumerate(buffers) if b.slot.name == written.get(name, name))
    slot, element = buffers[index].slot, _element(instance, buffers[index].slot)
    argument = (
        f"jaxkern::pass<{parameter}>(item.of(array{index}, numbers.at + {rank * (index + 1)}))"
    )
    condition = f"jaxkern::kPointsTo<{parameter}, {element}>"
    requirement = f"a pointer to {element} ({name} is {np.dtype(instance.dtype_of(slot))})"
    if any(output.name == name for output in instance.declaration.outputs):
        return (
            argument,
            f"{condition} && !jaxkern::kIsReadOnly<{parameter}>",
            f"{requirement}, not const",
        )
    if not slot.core:
        return (
            argument,
            f"{condition} || jaxkern::Holds<{parameter}, {element}>",
            f"{requirement}, or its value",
        )
    return argument, condition, requirement
