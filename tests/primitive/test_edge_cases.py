"""The kinds of fault that kernels tend to have, for every op in the table."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import (
    ON_GPU,
    PASSES,
    assert_matches_oracle,
    compile_kernels,
    expected_passes,
    kernel_calls,
    run_kernels,
    three_passes,
)
from support.table import MAIN_OPS, each_core, each_main_op, each_op

import jaxkern as jk
from jaxkern.testing._compare import assert_close, in_float64, tolerance_for, widened
from jaxkern.testing._transforms import pullback, pushforward


@pytest.mark.quick(27)
@each_op
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dtype(entry, dtype):
    with jax.enable_x64(dtype == "float64"):
        args = entry.arguments(dtype=dtype)
        if dtype in entry.plain_dtypes:
            with pytest.raises(ValueError, match=f"{entry.name}.* no kernel for {dtype}"):
                entry.op(*args)
            with jk.implementation("auto"):
                jk.testing.check(entry.op, *args, reference=entry.reference, transforms=["grad"])
            return
        _, _, gradients = assert_matches_oracle(entry, *args)
    assert [g.dtype for g in gradients] == [x.dtype for x in args if x.dtype != jnp.int32]


@pytest.mark.quick(7)
@pytest.mark.parametrize(
    "entry", [e for e in MAIN_OPS if len(e.batched) < len(e.arguments())], ids=lambda e: e.name
)
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"),
    [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float16")],
)
def test_parameters_of_another_dtype(entry, dtype, parameter_dtype):
    args = entry.arguments(core=entry.large, dtype=dtype, parameter_dtype=parameter_dtype)
    value, _, gradients = assert_matches_oracle(entry, *args)
    alike = jax.eval_shape(entry.op, *entry.arguments(core=entry.large, dtype=dtype))
    assert jax.tree.leaves(value)[0].dtype == jax.tree.leaves(alike)[0].dtype
    assert [g.dtype for g in gradients] == [x.dtype for x in args if x.dtype != jnp.int32]


@pytest.mark.quick(26)
@each_core("ragged")
@pytest.mark.parametrize("turn", range(1 + ON_GPU))
def test_sizes_off_the_tile(entry, core, turn):
    """Only on a GPU does the dtype change the layout, so a CPU takes one for each size."""
    dtype = ("bfloat16", "float32")[(entry.ragged.index(core) + turn) % 2]
    args = entry.arguments((5,), core, dtype)
    actual, expected = run_kernels(entry, *args), expected_passes(entry, *args)
    if core == 1:  # Derivatives in x cancel to almost 0, so their error is measured against 1.
        actual, expected = jax.tree.map(lambda x: widened(x) + 1, (actual, expected))
    assert_close(actual, expected, tolerance_for(args))


@pytest.mark.quick(5)
@each_main_op
def test_a_single_item_with_no_batch_axis(entry):
    assert_matches_oracle(entry, *entry.arguments(batch=()))


@pytest.mark.quick(7)
@each_main_op
@pytest.mark.parametrize("batch", [(0,), (3, 0)])
def test_no_items(entry, batch):
    args = entry.arguments(batch)
    value, _, gradients = jax.jit(three_passes(entry.op))(*args)
    assert all(y.shape[: len(batch)] == batch for y in jax.tree.leaves(value))
    assert [g.shape for g in gradients] == [x.shape for x in args if x.dtype != jnp.int32]
    assert not any(g.any() for g in gradients)


@pytest.mark.quick(10)
@each_core("empty")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_items(entry, core):
    args = entry.arguments(core=core)
    assert_close(jax.jit(three_passes(entry.op))(*args), expected_passes(entry, *args), 1e-6)


@pytest.mark.gpu
@each_main_op
def test_more_items_than_a_grid_axis_holds(entry):
    assert_matches_oracle(entry, *entry.arguments((80_000,), entry.ragged[1]))


@pytest.mark.quick(6)
@each_main_op
@pytest.mark.parametrize("groups", [64, pytest.param(65536, marks=pytest.mark.gpu)])
def test_each_item_has_its_own_parameters(entry, groups):
    """Under two vmaps. The larger case has more groups than a grid's y or z axis holds."""
    batch = (2, groups)
    args = [
        x if i in entry.batched else x * jnp.linspace(0.5, 1, batch[1]).reshape(-1, *[1] * x.ndim)
        for i, x in enumerate(entry.arguments(batch, entry.ragged[1]))
    ]
    outer = tuple(0 if i in entry.batched else None for i in range(len(args)))
    actual = run_kernels(entry, *args, op=jax.vmap(jax.vmap(entry.op), outer))
    expected = in_float64(three_passes(jax.vmap(jax.vmap(entry.reference), outer)), *args)
    assert_close(actual, expected, 1e-4)


@pytest.mark.quick(4)
@each_main_op
def test_arrays_that_start_one_element_into_a_buffer(entry):
    args = entry.arguments((4,), entry.large, jnp.bfloat16)

    expected = run_kernels(entry, *args)

    def shifted(tree):
        return jax.tree.map(lambda x: jnp.pad(x.ravel(), (1, 0)), tree)

    def write(buffer, y):
        return jax.lax.dynamic_update_slice(buffer, y.ravel(), [1])

    def between_buffers(sources, targets):
        operands = [b[1:].reshape(x.shape) for b, x in zip(sources, args, strict=True)]
        return jax.tree.map(write, targets, three_passes(entry.op)(*operands))

    targets = jax.tree.map(jnp.zeros_like, shifted(expected))
    actual = jax.jit(between_buffers, donate_argnums=1)(shifted(args), targets)
    # Unaligned rows are added up in another order, which may move the last bit.
    assert_close(actual, shifted(expected), 2**-7 * ON_GPU)


@each_op
def test_a_poisoned_item_spoils_no_other(entry):
    args, first = entry.arguments(batch=(6,)), entry.batched[0]
    run = compile_kernels(entry, *args)

    def of_others(value, tangents, gradients):
        return jax.tree.map(lambda x: np.delete(x, 2, 0), (value, tangents, gradients[first]))

    clean = run(*args)
    # Blockwise attention starts again in another form, which XLA may round differently on a GPU.
    tolerance = 1e-6 if ON_GPU and entry.name == "dot_product_attention" else 0
    for poison in (np.inf, np.nan):
        inside = [min(3, size - 1) for size in args[first].shape[1:]]
        args[first] = args[first].at[(2, *inside)].set(poison)
        poisoned = run(*args)
        assert_close(of_others(*poisoned), of_others(*clean), tolerance)
    assert np.isnan(jax.tree.leaves(poisoned)[0][2]).any()


@pytest.mark.quick(10)
@each_op
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_error_is_within_three_times_that_of_plain_jax(entry, dtype):
    """Values far from 0, and parameter gradients that sum over many items."""
    first, *rest = entry.arguments(entry.items_for(2**18 if ON_GPU else 2**16), entry.large, dtype)
    args = entry.stress(first), *rest
    expected = jax.tree.leaves(expected_passes(entry, *args))

    def errors(passes):
        pairs = zip(jax.tree.leaves(passes), expected, strict=True)
        return np.array([np.linalg.norm(widened(a) - b) for a, b in pairs])

    with jk.implementation("reference"):
        plain = errors(jax.jit(three_passes(entry.op))(*args))
    eps = float(jnp.finfo(dtype).eps) / 4 if entry.rounds_matmul_operands else 0
    eps = max(eps, np.finfo(np.float32).eps)
    one_rounding = eps * np.array([np.linalg.norm(x) for x in expected])
    ours = errors(run_kernels(entry, *args))
    assert (ours <= 3 * np.maximum(plain, one_rounding)).all(), (ours, plain)


@pytest.mark.quick(4)
@each_main_op
def test_inputs_are_intact_after_the_gradient(entry):
    first, *rest = entry.arguments()

    @jax.jit
    def reusing(first):
        temporary = 2 * first  # XLA is free to overwrite this one once it is dead.
        return three_passes(entry.op)(temporary, *rest), temporary

    np.testing.assert_array_equal(reusing(first)[1], 2 * np.asarray(first))


@pytest.mark.quick(3)
@each_main_op
def test_twenty_runs_give_the_same_bits(entry):
    args = entry.arguments(entry.items_for(2**22 if ON_GPU else 2**17), entry.large, jnp.bfloat16)
    run = compile_kernels(entry, *args)
    first = jax.device_get(run(*args))
    # Where one 16-bit matmul feeds another, a few of millions of elements have larger errors.
    slack = 3 if entry.rounds_matmul_operands or entry.name == "moe" else 1
    assert_close(first, expected_passes(entry, *args), slack * tolerance_for(args))
    for _ in range(20):
        assert all(map(np.array_equal, jax.tree.leaves(run(*args)), jax.tree.leaves(first)))


@pytest.mark.slow
def test_ops_shapes_and_threads_do_not_disturb_each_other():
    entries = [
        entry
        for entry in MAIN_OPS
        if entry.targets("fwd") and (ON_GPU or not entry.emulated_handlers)
    ]
    problems = [(e, e.arguments((items,), e.large)) for e in entries for items in (3, 70)]
    programs = [jax.jit(three_passes(e.op)).lower(*args).compile() for e, args in problems]
    assert all(kernel_calls(program.as_text()) for program in programs)
    expected = [expected_passes(entry, *args) for entry, args in problems]

    def run(i):
        assert_close(programs[i](*problems[i][1]), expected[i], 3e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, np.random.default_rng(0).integers(len(problems), size=100)))


@pytest.mark.huge
@each_main_op
def test_offsets_past_2_to_the_32(entry):
    """Zeros, but for the first and last items. Those must equal the two run alone."""
    entry = entry.in_dtype(jnp.bfloat16)
    if not entry.targets("fwd") or entry.name == "moe":
        pytest.skip("it has a test of its own")
    ends = entry.arguments((2,), entry.lean or entry.large, jnp.bfloat16)
    items = 2**32 // ends[0][0].size + 16

    def spread(x):
        return jax.lax.pad(
            x, jnp.zeros((), x.dtype), [(0, 0, items - 2)] + [(0, 0, 0)] * (x.ndim - 1)
        )

    def through_huge_arrays(*args):
        results = entry.op(*(spread(x) if i in entry.batched else x for i, x in enumerate(args)))
        return jax.tree.map(lambda y: y[:: items - 1], results)

    # One pass at a time, or their arrays would not fit together.
    passes = through_huge_arrays, pushforward(through_huge_arrays), pullback(through_huge_arrays)
    for kind, function, expected in zip(PASSES, passes, expected_passes(entry, *ends), strict=True):
        compiled = jax.jit(function).lower(*ends).compile()
        assert entry.targets(kind) <= set(kernel_calls(compiled.as_text()))
        assert_close(compiled(*ends), expected, tolerance_for(ends), kind)
