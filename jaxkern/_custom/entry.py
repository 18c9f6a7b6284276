"""Writes the entry that calls a user's kernel, or host function, for each item of a batch."""

import math
import re
from collections.abc import Iterator, Sequence

from jaxkern._custom import variables
from jaxkern._custom.arguments import Arguments, Buffer, batch_of, element_type, uses_torch
from jaxkern._custom.declaration import Constant, Constants
from jaxkern._custom.instance import Instance
from jaxkern._jit.compiler import Program
from jaxkern._jit.cpp.preprocessor import IDENTIFIER
from jaxkern._jit.launch import MAX_BLOCKS, Launch

_MAX_GRID_Y_OR_Z = 65535
_GRID_REGISTER = re.compile(r'"[^"\n]*%n?ctaid')
_EMULATED_RANK = 2  # Padding to this many batch axes lets one slow compile serve most batches.
_TORCH_TYPES = {"__half": "at::Half", "__nv_bfloat16": "at::BFloat16"}
_NEEDS_CUDA_HEADERS = re.compile(r"\b(__\w+__|__half|__nv_\w+|(float|double)2|cuda\w*)\b")


def plan(
    instance: Instance, constants: Constants, platform: str, buffers: Sequence[Buffer]
) -> Launch:
    declaration, geometry = instance.declaration, instance.geometry(constants)
    items, blocks = math.prod(batch_of(buffers)), math.prod(geometry.grid)
    if items * blocks > MAX_BLOCKS:
        raise ValueError(
            f"{declaration.function}: {items} items of {blocks} blocks are more than the "
            f"{MAX_BLOCKS} blocks of a launch; split the batch"
        )
    arguments = Arguments(instance, constants, buffers, _EMULATED_RANK * (platform == "cpu"))
    symbol = f"jaxkern_{declaration.function.replace('::', '_')}{'_jvp' * instance.depth}"
    function = f"::{declaration.function}{_template_arguments(instance, constants)}"
    prologue, grid = ["#define JAXKERN_DUAL"] * bool(instance.depth), geometry.grid
    if declaration.is_host_function:
        entry = list(_host_entry(instance, function, arguments, buffers))
        if _NEEDS_CUDA_HEADERS.search(
            " ".join([declaration.code, *entry, *declaration.source.headers])
        ):
            prologue.append("#define JAXKERN_USES_CUDA")
    else:
        bounds = _launch_bounds(instance, math.prod(geometry.block)) if platform == "cuda" else "1"
        head = f"JAXKERN_ENTRY({bounds}) {symbol}"
        entry = list(_kernel_entry(instance, head, function, arguments, buffers))
        if platform == "cuda" and (items > 1 or max(grid[1:]) > _MAX_GRID_Y_OR_Z):
            if any(_GRID_REGISTER.search(file.text) for file in declaration.source.files):
                raise ValueError(
                    f"{declaration.function}: a batch or a very tall grid is launched along x, "
                    "which %ctaid and %nctaid in inline PTX would show; use blockIdx and gridDim"
                )
            prologue.append(f"#define JAXKERN_GRID {', '.join(map(str, grid))}")
            grid, items = (items * blocks, 1, 1), 1

    macros = _macros(instance, constants)
    lines = [
        f"#include <jaxkern/{'host_entry' if declaration.is_host_function else 'entry'}.h>",
        *["#include <jaxkern/symbols.h>"] * bool(declaration.symbols),
        *(f"#define {name} {value}" for name, value in macros.items()),
        '#include "0.cuh"',
        *(
            f'static_assert({name} == {value}, "jaxkern: the source defines {name} too; '
            f'put that inside #ifndef {name}");\n#undef {name}'
            for name, value in macros.items()
        ),
        *arguments.concepts,
        *entry,
    ]
    numbers = arguments.numbers or [0]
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


def _array_type(instance: Instance, buffer: Buffer) -> str:
    return f"{'const ' * (not buffer.is_result)}{element_type(instance, buffer.slot)}*"


def _kernel_entry(
    instance: Instance, head: str, kernel: str, arguments: Arguments, buffers: Sequence[Buffer]
) -> Iterator[str]:
    passed = arguments.of_function()
    fills = list(variables.fills(instance, arguments))
    yield f"{head}("
    for i, buffer in enumerate(buffers):
        restrict = " __restrict__" * (not buffer.is_result)
        yield f"    {_array_type(instance, buffer)}{restrict} array{i},"
    yield f"    const jaxkern::Numbers<{len(arguments.numbers) or 1}> numbers) {{"
    yield f"  using Kernel = decltype(&{kernel});"
    yield from arguments.checks
    yield f"  const jaxkern::Item<{arguments.rank}> item(numbers.at, jaxkern::item_index());"
    if fills:
        yield from ["  if (!(threadIdx.x | threadIdx.y | threadIdx.z)) {", *fills, "  }"]
        yield "  __syncthreads();"
    yield f"  {kernel}({', '.join(passed)});"
    yield "}"


def _host_entry(
    instance: Instance, function: str, arguments: Arguments, buffers: Sequence[Buffer]
) -> Iterator[str]:
    declaration, passed = instance.declaration, arguments.of_function()
    options = declaration.uses_default_stream, variables.has_state(declaration.source)
    address = f"&{function}"
    if declaration.is_overloaded:  # As when a launcher has its kernel's name.
        types = [f"P{i}" for i in range(len(passed))]
        pointer = f"R (*f)({', '.join(types)})"
        yield f"template <class R, class {', class '.join(types)}>"
        yield f"auto jaxkern_overload({pointer}) {{ return f; }}"
        address = f"jaxkern_overload({address})"
    yield "JAXKERN_HOST_ENTRY(jaxkern::abi::HostCall* call) {"
    yield f"  using Kernel = decltype({address});"
    yield from arguments.checks
    yield "  const struct { const long long* at; } numbers{call->numbers};"
    for i, buffer in enumerate(buffers):
        yield f"  const auto array{i} = ({_array_type(instance, buffer)})call->arrays[{i}];"
    yield f"  jaxkern::for_each_item(call, {str(options).lower()[1:-1]}, [&](unsigned index) {{"
    yield f"    const jaxkern::Item<{arguments.rank}> item(numbers.at, index);"
    # These are variables, since a parameter may be a reference.
    yield from (f"    auto argument{i} = {text};" for i, text in enumerate(passed))
    yield f"    return {function}({', '.join(f'argument{i}' for i in range(len(passed)))});"
    yield "  });"
    yield "}"


def _literal(value: Constant) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"({value!r})" if value < 0 else repr(value)


def _template_arguments(instance: Instance, constants: Constants) -> str:
    known = {name: _literal(value) for name, value in instance.values(constants).items()}
    known["T"] = element_type(instance, None)
    if uses_torch(instance):  # Such kernels mix T with floats, which is ambiguous for __half.
        known["T"] = _TORCH_TYPES.get(known["T"], known["T"])
    text = instance.declaration.template_arguments
    return IDENTIFIER.sub(lambda word: known.get(word[0], word[0]), text)


def _macros(instance: Instance, constants: Constants) -> dict[str, str]:
    """The constants that the source uses, and that reach it in no other way."""
    declaration = instance.declaration
    passed = IDENTIFIER.findall(declaration.template_arguments)
    passed += [x.name for argument in declaration.arguments for x in argument.fields() if x.name]
    used = set(IDENTIFIER.findall(declaration.code))
    return {
        name: _literal(value)
        for name, value in constants
        if name not in (*passed, *declaration.size_names) and name in used
    }


def _launch_bounds(instance: Instance, threads: int) -> str:
    """The actual block size, so that its registers always fit, and the user's minimum of blocks."""
    in_source = instance.declaration.in_source
    blocks = in_source and re.search(r"__launch_bounds__\s*\([^,()]*,\s*(\d+)\s*\)", in_source.head)
    return f"{threads}, {blocks[1]}" if blocks else str(threads)
