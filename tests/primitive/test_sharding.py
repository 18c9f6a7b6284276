"""Every op on four CPU devices, on each kind of mesh."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, auto_axes
from jax.sharding import PartitionSpec as P
from support.helpers import (
    PASSES,
    collectives,
    derivatives,
    expected_passes,
    kernel_calls,
    oracle_result,
    run_python,
    three_passes,
)
from support.table import (
    CAUSAL_CONV1D,
    CROSS_ENTROPY,
    LINEAR_SCAN,
    OPS,
    RMS_NORM,
    SELECTIVE_SCAN,
    each_main_op,
)

import jaxkern as jk
from jaxkern.testing._compare import assert_close

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SEQUENCE_OPS = ("linear_scan", "selective_scan", "causal_conv1d")


pytestmark = pytest.mark.on_cpu


def mesh_of(*axis_types):
    shape, names = ((4,), ("a",)) if len(axis_types) == 1 else ((2, 2), ("a", "b"))
    return jax.make_mesh(shape, names, axis_types, devices=jax.devices("cpu"))


def batch_specs(entry, args, *axes):
    return [P(*axes) if i in entry.batched else P() for i in range(len(args))]


def run_sharded(entry, mesh, args, specs, op=None, transform=derivatives, ambient=True):
    """Checks the results against the oracle's, and returns the compiled text."""
    expected = oracle_result(entry, transform, *args)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh if ambient else None):
        compiled = jax.jit(transform(op or entry.op)).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-4)
    return compiled.as_text()


def items_per_device(hlo):
    return {int(n) for n in re.findall(r"operand_layout_constraints=\{f32\[1,(\d+)", hlo)}


def assert_no_data_moves(entry, hlo):
    assert set(kernel_calls(hlo)) == entry.targets(*PASSES)
    assert set(collectives(hlo)) <= {"all-reduce"}


@pytest.mark.quick(13)
@each_main_op
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("ambient", [True, False], ids=["set_mesh", "no_set_mesh"])
def test_sharded_batch(entry, kind, ambient):
    args = entry.arguments((8, 3))
    specs = batch_specs(entry, args, "a")
    assert_no_data_moves(entry, run_sharded(entry, mesh_of(kind), args, specs, ambient=ambient))


@pytest.mark.quick(4)
@each_main_op
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_two_sharded_batch_axes(entry, kind):
    args = entry.arguments((4, 6))
    specs = batch_specs(entry, args, "a", "b")
    assert_no_data_moves(entry, run_sharded(entry, mesh_of(kind, kind), args, specs))


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "entry", [LINEAR_SCAN, SELECTIVE_SCAN, CAUSAL_CONV1D], ids=lambda e: e.name
)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_sequences_sharded_over_batch_and_channels(entry, kind):
    args, channels = entry.arguments((2,), entry.even), entry.even[1]
    specs = [P(*({2: "a", channels: "b"}.get(size) for size in x.shape)) for x in args]
    hlo = run_sharded(entry, mesh_of(kind, kind), args, specs)
    assert_no_data_moves(entry, hlo)
    assert f"operand_layout_constraints={{f32[1,1,12,{channels // 2}]" in hlo


def largest_exchange(hlo):
    lines = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(", hlo)
    shapes = re.findall(r"f32\[([\d,]+)\]", " ".join(lines))  # Segment ids may be gathered.
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.quick(6)
@pytest.mark.parametrize(
    "entry", [e for e in OPS if e.name in SEQUENCE_OPS], ids=lambda e: f"{e.name}-{e.variant}"
)
@pytest.mark.parametrize(
    ("kind", "steps"), [(AUTO, 400), (EXPLICIT, 400), (AUTO, 8)], ids=["auto", "explicit", "short"]
)
def test_sharded_time_exchanges_only_states(entry, kind, steps):
    args = entry.arguments((2,), (steps, *entry.core[1:]))
    specs = [P(None, ("b", "a")) if x.shape[:2] == (2, steps) else P() for x in args]
    hlo = run_sharded(entry, mesh_of(kind, kind), args, specs)
    assert re.search(rf"operand_layout_constraints={{f32\[\d,\d,{steps // 4},", hlo)
    assert largest_exchange(hlo) <= 4 * 2 * 4 * 5  # Devices x batch x state.


@pytest.mark.quick(4)
@each_main_op
@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_parameters_inside_shard_map(entry, check_vma):
    args, mesh = entry.arguments((8, 3)), mesh_of(AUTO)
    specs = tuple(batch_specs(entry, args, "a"))
    op = jax.shard_map(entry.op, mesh=mesh, in_specs=specs, out_specs=P("a"), check_vma=check_vma)
    assert_no_data_moves(entry, run_sharded(entry, mesh, args, specs, op))


@pytest.mark.quick(3)
@each_main_op
def test_shard_map_over_part_of_an_explicit_mesh(entry):
    if entry.name == "aggregate":
        pytest.skip("JAX cannot transpose a gather by constant indices here")
    args, mesh = entry.arguments((4, 6)), mesh_of(EXPLICIT, EXPLICIT)
    in_specs = tuple(batch_specs(entry, args, "a"))
    op = jax.shard_map(entry.op, mesh=mesh, in_specs=in_specs, out_specs=P("a"), axis_names={"a"})
    hlo = run_sharded(entry, mesh, args, batch_specs(entry, args, "a", "b"), op)
    if not jax.__version__.startswith("0.10."):  # There shard_map itself gathers the other axis.
        assert_no_data_moves(entry, hlo)


@pytest.mark.quick(6)
@each_main_op
@pytest.mark.parametrize("other", ["explicit", "manual"])
def test_a_mixed_mesh_keeps_the_kernel_and_gathers_nothing(entry, other):
    args, mesh = entry.arguments((4, 6)), mesh_of(EXPLICIT if other == "explicit" else AUTO, AUTO)
    op, specs = entry.op, batch_specs(entry, args, "a", "b")
    if other == "manual":
        in_specs = tuple(batch_specs(entry, args, "a"))
        op = jax.shard_map(op, mesh=mesh, in_specs=in_specs, out_specs=P("a"), axis_names={"a"})
    with jk.implementation("auto" if entry.name == "rms_norm" else "kernel"):
        assert_no_data_moves(entry, run_sharded(entry, mesh, args, specs, op))


@pytest.mark.parametrize(
    ("sizes", "auto_spec"),
    [((2, 2, 1), P(None, "b")), ((2, 1, 2), P("c", "b")), ((2, 1, 2), P(None, ("c", "b")))],
    ids=str,
)
@pytest.mark.parametrize("outer", [AUTO, EXPLICIT], ids=["manual", "explicit"])
def test_a_vocabulary_is_reduced_over_the_auto_axes_of_a_mixed_mesh(sizes, auto_spec, outer):
    mesh = jax.make_mesh(sizes, ("b", "a", "c"), (AUTO, outer, AUTO), devices=jax.devices("cpu"))
    args = CROSS_ENTROPY.arguments((2, 4), 40)
    specs, op = [P("a", *auto_spec), P("a")], CROSS_ENTROPY.op
    if outer == AUTO:
        op = jax.shard_map(op, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    assert set(collectives(run_sharded(CROSS_ENTROPY, mesh, args, specs, op))) <= {"all-reduce"}


@pytest.mark.quick(13)
@each_main_op
@pytest.mark.parametrize(("kind", "items"), [(AUTO, 8), (AUTO, 3), (EXPLICIT, 8)])
def test_sharded_core_axis(entry, kind, items):
    args = entry.arguments((items,), entry.even)
    specs = [P(None, "a") if x.shape[:2] == args[0].shape[:2] else P() for x in args]
    hlo = run_sharded(entry, mesh_of(kind), args, specs)
    # Where the batch divides, each device gets whole items of its own and not all of them.
    is_divided = entry.splits_rows or entry.name in (*SEQUENCE_OPS, "cross_entropy")
    assert (
        is_divided or not entry.targets("fwd") or items_per_device(hlo) == {2 if items == 8 else 3}
    )


@pytest.mark.quick(4)
@each_main_op
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_parameters_sharded_over_the_batchs_mesh_axis(entry, kind):
    args = entry.arguments((8,), entry.even)
    hlo = run_sharded(entry, mesh_of(kind), args, [P("a")] * len(args))
    assert entry.splits_rows or not entry.targets("fwd") or items_per_device(hlo) == {2}


@pytest.mark.quick(3)
@each_main_op
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_per_example_gradients_and_second_order(entry, kind):
    args = entry.arguments((8, 3))
    axes = tuple(0 if i in entry.batched else None for i in range(len(args)))

    def transform(op):
        def loss(*args):
            return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(op(*args)))

        floats = tuple(i for i, x in enumerate(args) if x.dtype != jnp.int32)
        curvature = jax.grad(lambda *a: jnp.sum(jax.grad(loss)(*a) ** 2), floats)
        return lambda *a: (jax.vmap(jax.grad(loss, floats), axes)(*a), curvature(*a))

    specs = batch_specs(entry, args, "a")
    hlo = run_sharded(entry, mesh_of(kind), args, specs, transform=transform)
    assert "all-gather" not in collectives(hlo)


def test_inside_auto_axes_of_an_explicit_mesh():
    args = RMS_NORM.arguments((8,))

    def transform(op):
        gradient = jax.grad(lambda *args: jnp.sin(op(*args)).sum(), 1)
        return gradient if op is not RMS_NORM.op else auto_axes(gradient, out_sharding=P())

    hlo = run_sharded(RMS_NORM, mesh_of(EXPLICIT), args, [P("a"), P()], transform=transform)
    assert items_per_device(hlo) == {2}


@pytest.mark.quick(2)
@each_main_op
def test_items_that_do_not_divide_among_the_devices(entry):
    args, mesh = entry.arguments((6,)), mesh_of(AUTO)

    def uneven(first, *rest):
        return entry.op(jax.lax.with_sharding_constraint(first, NamedSharding(mesh, P("a"))), *rest)

    assert_close(jax.jit(three_passes(uneven))(*args), expected_passes(entry, *args), 3e-5)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_an_eager_call_keeps_the_sharding(kind):
    placed = NamedSharding(mesh_of(kind), P("a", None))
    y = jk.rms_norm(jax.device_put(jnp.full((8, 4), 3.0), placed), jnp.arange(4.0))
    assert y.sharding.is_equivalent_to(placed, 2)
    assert_close(y, jnp.tile(jnp.arange(4.0), (8, 1)), 1e-6)


def test_the_persistent_cache_tells_sharded_calls_apart(tmp_path):
    script = """
import jax, jax.numpy as jnp, jaxkern as jk
mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(jnp.ones((8, 4)), jax.NamedSharding(mesh, jax.P("a")))
for op, eps in (jk.rms_norm, 0.0), (jk.rms_norm, 3.0), (jk.layer_norm, 3.0):
    print(jax.jit(lambda x: op(x, eps=eps))(x)[0, 0])
"""
    for _ in range(2):
        result = run_python(
            "-c",
            script,
            JAX_PLATFORMS="cpu",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
        )
        assert result.stdout.split() == ["1.0", "0.5", "0.0"], result.stderr
    assert any(tmp_path.iterdir())
