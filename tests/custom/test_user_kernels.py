"""Ordinary CUDA kernels run unchanged, alone and in batches."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.helpers import ON_GPU, collectives, compiled_text, kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern.testing._compare import assert_close

KERNELS = Path(__file__).parent / "kernels"
textbook = jk.Module.from_file(KERNELS / "textbook.cu")
libraries = jk.Module.from_file(KERNELS / "libraries.cu")


def blocks_of(count):
    return {"grid": lambda d: jk.cdiv(d.n, count), "block": count}


saxpy = textbook.kernel(
    "saxpy",
    "a(), x(n), y(n) -> z(n)",
    grid=2,
    block=32,
    arguments="n, a, x, y",
    in_place={"z": "y"},
)
total = textbook.kernel(
    "sum",
    "d_in(n) -> d_out()",
    **blocks_of(64),
    arguments="d_out, d_in, n",
    shared_bytes=4 * 64,
    zeroed=["d_out"],
)
histogram = textbook.kernel(
    "histogram", "values(n):int32 -> counts(bins):int32", **blocks_of(64), zeroed="counts"
)
permute = textbook.kernel(
    "volumes::permute",
    "in(d,h,w) -> out(w,h,d)",
    grid=lambda d: (jk.cdiv(d.w, 4), jk.cdiv(d.h, 2), jk.cdiv(d.d, 3)),
    block=(4, 2, 3),
)
block_sum = libraries.kernel(
    "block_sum", "x(n) -> total()", grid=1, block=128, reference=lambda x: x.sum()
)
multiply_add = libraries.kernel("multiply_add<T>", "x(n), scale() -> y(n)", **blocks_of(32))


@dataclasses.dataclass
class Case:
    kernel: Callable
    expected: Callable
    shapes: list
    dtype: str = "float32"

    def arguments(self, batches):
        rng = np.random.default_rng(0)
        high = {"int32": 1000, "uint8": 2}.get(self.dtype)
        draw = partial(rng.integers, high) if high else rng.normal
        shapes = [batch + shape for batch, shape in zip(batches, self.shapes, strict=False)]
        return [np.asarray(draw(size=shape), jnp.dtype(self.dtype)) for shape in shapes]


def count_votes(x):
    return np.cumsum(x) - x, np.array([*[x.sum()] * 3, 4, x.any(), x.all()])


CASES = {
    "saxpy": Case(saxpy, lambda a, x, y: a * x + y, [(), (131,), (131,)]),
    "sum": Case(total, np.sum, [(333,)]),
    "softmax": Case(
        textbook.kernel(
            "softmax", "x(r,n) -> y(r,n)", grid=lambda d: jk.cdiv(d.r, 4), block=(32, 4)
        ),
        partial(scipy.special.softmax, axis=1),
        [(7, 45)],
    ),
    "histogram": Case(
        partial(histogram, bins=9), lambda x: np.bincount(x % 9, minlength=9), [(200,)], "int32"
    ),
    "permute": Case(permute, lambda x: x.T + 432, [(10, 5, 7)]),
    "votes": Case(
        textbook.kernel("votes", "x(32):uint8 -> before(32):int32, all(6):int32", grid=1, block=32),
        count_votes,
        [(32,)],
        "uint8",
    ),
    "float4": Case(
        textbook.kernel("negate4", "x(n) -> y(n)", **blocks_of(32)), np.negative, [(63,)]
    ),
    "cooperative_groups": Case(
        textbook.kernel(
            "tile_maxima<T>", "x(n) -> y(9)", **blocks_of(32), arguments=["x", "y", "n"]
        ),
        lambda x: np.maximum.reduceat(x, range(0, 70, 8)),
        [(70,)],
    ),
    "large_shared_memory": Case(
        textbook.kernel(
            "reverse", "x(n) -> y(n)", grid=1, block=96, shared_bytes=lambda d: 4 * d.n
        ),
        np.flip,
        [(20_000,)],
    ),
    "float16": Case(multiply_add, lambda x, s: x * s + 1, [(50,), ()], "float16"),
    "bfloat16": Case(multiply_add, lambda x, s: x * s + 1, [(50,), ()], "bfloat16"),
    "cub": Case(block_sum, np.sum, [(100,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_alone_and_under_nested_vmap(name):
    if name == "cub" and not ON_GPU:
        pytest.skip("needs a GPU")
    case = CASES[name]
    args = case.arguments([()] * 3)
    assert_close(case.kernel(*args), case.expected(*args), 1e-4 if "16" not in name else 1e-2)

    # The first operand varies both ways, and the others only one way.
    first, *rest = args = case.arguments([(2, 3), (3,), (3,)])
    nested = jax.jit(jax.vmap(jax.vmap(case.kernel), (0, *[None] * len(rest))))
    compiled = nested.lower(*args).compile()
    assert kernel_calls(compiled.as_text()) == {"kernel_fwd": 1}
    assert " while(" not in compiled.as_text()
    results = jax.device_get(compiled(*args))
    for i, j in np.ndindex(2, 3):
        expected = case.expected(first[i, j], *(x[j] for x in rest))
        found = jax.tree.map(lambda y: y[i, j], results)  # noqa: B023
        assert_close(found, expected, 1e-4 if "16" not in name else 1e-2)


@needs_nvrtc
@pytest.mark.skipif(ON_GPU, reason="they run")
@pytest.mark.parametrize("name", ["permute", "cooperative_groups", "cub"])
def test_compiles_for_a_gpu(name):
    """Each compile takes in the whole file."""
    traced = jax.jit(CASES[name].kernel).trace(*CASES[name].arguments([(3,)]))
    assert "ELF" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
def test_more_items_than_a_grid_axis_holds():
    x = np.arange(2 * 40_000 * 3, dtype=np.float32).reshape(2, 40_000, 3) % 11
    np.testing.assert_array_equal(
        jax.vmap(jax.vmap(multiply_add), (0, 0))(x, x[..., 0]), x * x[..., :1] + 1
    )


@pytest.mark.gpu
def test_more_blocks_than_a_grid_axis_holds():
    x = np.arange(140_000, dtype=np.float32).reshape(1, -1, 1)
    np.testing.assert_array_equal(permute(x), x + 100 + 10 * 70_000 + 1)


def test_three_batch_axes_that_each_broadcast():
    a, x, y = CASES["saxpy"].arguments([(2, 1, 4), (3, 1), (2, 1, 1)])
    assert_close(saxpy(a, x, y), a[..., None] * x + y, 1e-6)


def test_a_kernel_that_moves_vectors_reads_and_writes_slices():
    negate = CASES["float4"].kernel

    @jax.jit
    def on_slices(x):
        rows = jax.lax.map(negate, x.reshape(-1, 63))
        return negate(x[1:]), x.at[3:66].set(negate(x[:63])), rows.ravel()

    x = np.arange(4 * 63, dtype=np.float32)
    assert_close(on_slices(x), (-x[1:], np.r_[x[:3], -x[:63], x[66:]], -x), 0)


def test_an_unmapped_operand_is_not_copied():
    hlo = compiled_text(jax.vmap(multiply_add, (None, 0)), np.ones(50, "f"), np.ones(7, "f"))
    assert "operand_layout_constraints={f32[1,50]" in hlo


def test_an_in_place_kernel_leaves_its_input_intact_unless_donated():
    x, y = jnp.arange(5.0), jnp.ones(5)
    np.testing.assert_array_equal(saxpy(2, x, y), 2 * np.arange(5) + 1)
    np.testing.assert_array_equal(y, 1)
    np.testing.assert_array_equal(jax.jit(lambda x: saxpy(2, x, x) + x)(x), 4 * np.arange(5))
    donating = jax.jit(saxpy, donate_argnums=2).lower(2.0, x, y).compile()
    assert donating.memory_analysis().alias_size_in_bytes == y.nbytes


def test_constants_and_output_sizes_are_keywords_and_inputs_are_optional():
    iota = textbook.kernel(
        "iota",
        "-> y(n):int32",
        grid=1,
        block=32,
        constants={"start": -1, "step": 2.5},
        arguments="y, n, start, step",
    )
    assert iota(n=3).tolist() == [-1, 1, 4]
    assert jax.jit(lambda: iota(n=2, start=7))().tolist() == [7, 9]


def test_a_constant_is_a_macro_and_headers_and_options_are_used(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/one.cuh").write_text('#pragma once\n#include "../two.cuh"\n')
    two = "#pragma once\n#include <inner/one.cuh>\n__device__ int two() { return 2; }\n"
    (tmp_path / "two.cuh").write_bytes(two.replace("\n", "\r\n").encode("utf-16"))
    source = """
        #include "inner/one.cuh"
        #include <two.cuh>
        // #include "missing.cuh"
        __global__ void k(int* y) { *y = two() + TENS * 10 + HUNDREDS * 100; }"""
    module = jk.Module(source, include_dirs=[tmp_path], options=["-DHUNDREDS=4"])
    kernel = module.kernel("k", "-> y():int32", grid=1, block=1, constants={"TENS": 3})
    assert (kernel(), kernel(TENS=5)) == (432, 452)


def test_nothing_to_do():
    assert total(np.zeros((0, 5), "f")).shape == (0,)
    assert total(np.zeros((2, 0), "f")).tolist() == [0, 0]
    assert saxpy(1.0, np.zeros(0, "f"), np.zeros(0, "f")).shape == (0,)


def test_conversions_round_as_numpy_does():
    convert = libraries.kernel(
        "to_16_bits", "x(n) -> a(n):float16, b(n):bfloat16, back(n,2)", **blocks_of(256)
    )
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.where(np.isnan(halves), np.float16(np.nan), halves).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (halves[:-1] + halves[1:]) / 2
        x = np.concatenate([halves, ties, np.nextafter(ties, np.float32(0)), halves * 1e30])
        a, b = x.astype(np.float16), x.astype(jnp.bfloat16)
    assert_close(convert(x), (a, b, np.stack([a.astype("f"), b.astype("f")], 1)), 0)


def test_kernels_of_one_name_stay_apart():
    def constant(value):
        source = f"__device__ int v = {value}; __global__ void k(int* y) {{ *y = v; }}"
        return jk.Module(source).kernel("k", "-> y():int32", grid=1, block=1)

    assert jax.jit(lambda: [int_of() for int_of in map(constant, (1, 2, 1))])() == [1, 2, 1]


def test_a_loop_of_launches():
    """On a GPU, XLA records these in a command buffer."""

    def body(y, _):
        for _ in range(6):
            y = saxpy(1.0, jnp.arange(40.0), y)
        return y, total(y)

    _, sums = jax.jit(lambda y: jax.lax.scan(body, y, length=4))(jnp.zeros(40))
    assert sums.tolist() == [6 * 780 * step for step in (1, 2, 3, 4)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_batch_moves_no_data(kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    x = np.arange(8 * 3 * 3 * 3, dtype=np.float32).reshape(8, 3, 3, 3)
    placed = jax.device_put(x, NamedSharding(mesh, P("a")))
    compiled = jax.jit(permute).lower(placed).compile()
    np.testing.assert_array_equal(compiled(placed), x.transpose(0, 3, 2, 1) + 121)
    assert not collectives(compiled.as_text())
    assert "operand_layout_constraints={f32[2,27]" in compiled.as_text()


@pytest.mark.skipif(ON_GPU, reason="a GPU runs them all")
def test_what_the_emulator_cannot_run_uses_the_reference_or_is_named():
    x = np.ones(5, np.float32)
    with pytest.raises(ValueError, match=r"block_sum.*cannot run CUB"):
        block_sum(x)
    with jk.implementation("auto"):
        assert block_sum(x) == 5
        assert "plain JAX, because the CPU emulator cannot run CUB" in jk.explain(block_sum, x)
        with pytest.raises(ValueError, match=r"lane_ids needs a reference=.*inline PTX"):
            libraries.kernel("lane_ids", "-> y(32):int32", grid=1, block=32)()


def test_the_reference_implementation_has_no_custom_call():
    x = np.ones((2, 5), np.float32)
    with jk.implementation("reference"):
        assert "custom_call" not in jax.jit(block_sum).lower(x).as_text()
        with pytest.raises(ValueError, match=r"sum needs a reference=.*is 'reference'"):
            total(x)


@needs_nvrtc
def test_inspect():
    found = histogram.inspect(jax.ShapeDtypeStruct((5, 200), jnp.int32), bins=9)
    assert (found.grid, found.block, found.items) == ((4, 1, 1), (64, 1, 1), 5)
    assert (found.shared_bytes, found.spill_bytes) == (4 * 64, 0)
    assert 4 < found.registers < 64
    assert re.search(r"\.entry jaxkern_histogram\b", found.ptx)


def test_an_unused_template_may_name_a_function_that_needs_a_gpu():
    module = jk.Module("""
    __device__ int lane() { int i; asm("mov.u32 %0, %%laneid;" : "=r"(i)); return i; }
    template <class T> struct Unused { __device__ T get() { return lane(); } };
    __global__ void twice(const float* x, float* y) { *y = 2 * *x; }
    """)
    assert module.kernel("twice", "x(1) -> y(1)", grid=1, block=1)(jnp.ones(1)) == 2


def test_an_in_place_kernel_inside_a_scan():
    double = jk.Module("__global__ void f(float* x) { x[threadIdx.x] *= 2; }").kernel(
        "f", "x(n) -> y(n)", grid=1, block=64, arguments="y", in_place={"y": "x"}
    )
    rows = jnp.arange(192.0).reshape(3, 64)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.lax.map(double, x))(rows), 2 * rows)
