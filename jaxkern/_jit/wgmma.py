"""Writes the wrappers of Hopper's wgmma instruction, for cuda/mma/sm90.cuh to include.

Inline PTX must name each of an accumulator's registers, so C++ cannot make one wrapper for all
widths.
"""

import functools

# For each element type of C++: its name in PTX, and the depth of one instruction.
_ELEMENTS = {
    "BFloat16": ("bf16", 16),
    "Float16": ("f16", 16),
    "float": ("tf32", 8),
    "uint8_t": ("e4m3", 32),
}
_MAX_COLUMNS = 256


@functools.cache
def wrappers(element: str) -> str:
    """`Instruction<element, groups>` for every width, which is eight columns for each group."""
    if element not in _ELEMENTS:
        return ""
    return "".join(_wrapper(element, groups) for groups in range(1, _MAX_COLUMNS // 8 + 1))


def _wrapper(element: str, groups: int) -> str:
    name, depth = _ELEMENTS[element]
    count = 4 * groups
    outputs = ", ".join(f'"+f"(c[{i // 4}][{i % 4}])' for i in range(count))

    def numbered(first: int, length: int) -> str:
        return ", ".join(f"%{i}" for i in range(first, first + length))

    def statement(left: list[str], transposes: list[str]) -> str:
        # Only 16-bit operands can be transposed.
        transposes = transposes if depth == 16 else []
        inputs = ['"r"(int{accumulate})', *left, '"l"(b)', *(f'"n"({x})' for x in transposes)]
        a, b = numbered(count + 1, len(left)), count + 1 + len(left)
        operands = [f"{{{numbered(0, count)}}}", f"{{{a}}}" if len(left) > 1 else a, f"%{b}"]
        operands += ["accumulate, 1, 1", numbered(b + 1, len(transposes))]
        return (
            f'asm volatile("{{ .reg .pred accumulate; setp.ne.b32 accumulate, %{count}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{8 * groups}k{depth}.f32.{name}.{name} "
            f'{", ".join(filter(None, operands))}; }}" : {outputs} : {", ".join(inputs)});'
        )

    accumulator = f"Values<float, 4> (&c)[{groups}]"
    return f"""
template <>
struct Instruction<{element}, {groups}> {{
  template <int kTransposesA, int kTransposesB>
  __device__ static void from_shared({accumulator}, uint64_t a, uint64_t b, bool accumulate) {{
    {statement(['"l"(a)'], ["kTransposesA", "kTransposesB"])}
  }}
  template <int kTransposesB>
  __device__ static void from_registers({accumulator}, const Values<uint32_t, 4>& a, uint64_t b,
                                        bool accumulate) {{
    {statement([f'"r"(a[{i}])' for i in range(4)], ["kTransposesB"])}
  }}
}};
"""
