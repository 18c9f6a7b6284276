"""Every op under every transform, and what the transforms compile to."""

import itertools
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.helpers import ON_GPU, PASSES, compiled_text, kernel_calls, three_passes
from support.table import MAIN_OPS, each_main_op, each_op

import jaxkern as jk
from jaxkern.testing._compare import assert_close, in_float64
from jaxkern.testing._transforms import TRANSFORMS, pullback, pushforward


def total(entry):
    """A scalar whose gradient needs the op's value."""
    return lambda *args: sum(jnp.sum(jnp.abs(y) ** 2) for y in jax.tree.leaves(entry.op(*args)))


def assert_calls(entry, hlo, *passes):
    calls = kernel_calls(hlo)
    assert set(calls) == entry.targets(*passes)
    assert all(calls[entry.target(p)] <= entry.calls.get(p, 1) for p in passes), calls


@pytest.mark.slow
@each_main_op
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(entry, transform, lowered_targets):
    op = partial(entry.op)  # A new function, or `jit` might reuse an earlier test's program.
    if transform == "eager":
        jax.clear_caches()
    jk.testing.check(op, *entry.arguments(), reference=entry.reference, transforms=[transform])
    # Second derivatives with constant tangents need only the definition.
    if TRANSFORMS[transform].order < 2 and entry.targets("fwd"):
        assert lowered_targets & entry.targets(*PASSES)


@pytest.mark.quick(13)
@each_op
def test_the_plain_definition(entry):
    args = entry.arguments()
    with jk.implementation("reference"):
        jk.testing.check(
            entry.op,
            *args,
            reference=entry.reference,
            transforms=["jit", "hessian"],
            deterministic=not ON_GPU,
        )
        assert "custom_call" not in jax.jit(three_passes(entry.op)).lower(*args).as_text()


@pytest.mark.quick(3)
@each_main_op
def test_whole_jacobians_and_hessian(entry):
    first, *rest = entry.arguments(batch=(2,))

    def derivatives(op):
        def of(first, *rest):
            def f(x):
                return jax.tree.leaves(op(x, *rest))[0]

            hessian = jax.hessian(lambda x: jnp.sum(f(x) ** 2))
            return jax.jacfwd(f)(first), jax.jacrev(f)(first), hessian(first)

        return of

    expected = in_float64(derivatives(entry.reference), first, *rest)
    assert_close(jax.jit(derivatives(entry.op))(first, *rest), expected, 1e-4)


@pytest.mark.quick(3)
@each_main_op
def test_third_order(entry):
    def third(op):
        return pullback(pushforward(pullback(op), seed=1), seed=2)

    args = entry.arguments(batch=(2,))
    assert_close(jax.jit(third(entry.op))(*args), in_float64(third(entry.reference), *args), 3e-4)


@pytest.mark.quick(4)
@each_main_op
def test_transposing_twice_gives_the_tangent_kernel_back(entry):
    first, *rest = entry.arguments()

    def twice(op, first, *rest):
        results, pull = jax.vjp(lambda x: op(x, *rest), first)
        return jax.linear_transpose(pull, results)((jnp.cos(first),))

    ours = jax.jit(lambda *args: twice(entry.op, *args))
    expected = in_float64(lambda *args: twice(entry.reference, *args), first, *rest)
    assert_close(ours(first, *rest), expected, 3e-5)
    tangents = {target for target in entry.targets("jvp") if target.endswith("_jvp")}
    assert tangents <= set(kernel_calls(compiled_text(ours, first, *rest)))


@each_op
def test_grad_is_one_forward_and_one_backward_call(entry):
    args = entry.arguments()
    floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]
    assert_calls(entry, compiled_text(jax.grad(total(entry), floats), *args), "fwd", "vjp")


@each_op
def test_jvp_is_one_forward_and_one_tangent_call(entry):
    assert_calls(entry, compiled_text(pushforward(total(entry)), *entry.arguments()), "fwd", "jvp")


@pytest.mark.quick(4)
@each_main_op
def test_vmap_over_any_operands_adds_no_loop(entry):
    args = entry.arguments()
    choices = [axes for axes in itertools.product((None, 0), repeat=len(args)) if 0 in axes]
    for axes in choices[:: -(-len(choices) // 7)]:
        stacks = [x if a is None else jnp.stack([x] * 5) for x, a in zip(args, axes, strict=True)]
        hlo = compiled_text(jax.vmap(jax.grad(total(entry)), axes), *stacks)
        calls = kernel_calls(hlo)
        assert calls[entry.target("fwd")] == entry.calls.get("fwd", 1)
        assert calls[entry.target("vjp")] <= 1
        assert " while(" not in hlo


@pytest.mark.parametrize(
    "entry",
    [entry for entry in MAIN_OPS if len(entry.arguments()) > 1 and not entry.has_loop],
    ids=lambda entry: entry.name,
)
def test_vmap_does_not_copy_an_unmapped_operand(entry):
    first, *rest = entry.arguments(batch=() if entry.name == "aggregate" else (64,))
    mapped = jax.vmap(lambda last: entry.op(first, *rest[:-1], last))
    lowered = jax.jit(mapped).lower(jnp.stack([rest[-1]] * 5))
    (call,) = (line for line in lowered.compile().as_text().splitlines() if "custom-call(" in line)
    shape = re.search(r"operand_layout_constraints=\{f32\[([\d,]+)", call)[1].split(",")
    assert math.prod(map(int, shape)) == first.size
