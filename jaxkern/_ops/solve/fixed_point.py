"""Iterates to a fixed point, and differentiates it implicitly."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern import _jaxpr
from jaxkern._jit import cache
from jaxkern._ops.solve import iteration, while_graph
from jaxkern._ops.solve.iteration import Leaves
from jaxkern._ops.solve.solution import Solution
from jaxkern._ops.solve.while_graph import Step
from jaxkern._primitive import (
    Implementation,
    Op,
    accum_dtype,
    apply,
    arguments,
    compat,
    named,
    reference,
    rules,
    settings,
    sharding,
    with_standard_promotion,
)
from jaxkern._primitive.closure import TracedFunction
from jaxkern._primitive.explain import note
from jaxkern._primitive.signature import signature_for

_DERIVATIVE_SLACK = 100  # How far above its tolerance a derivative's own iteration may end.
_MAX_SOLVERS_PER_STEP = 16
_MAX_CHEAP_EQUATIONS, _MAX_CHEAP_ELEMENTS = 64, 2**19
# By the id of a step, which need not be hashable.
_SOLVERS: dict[int, collections.deque[tuple[TracedFunction, Callable[..., Solution]]]] = {}


@with_standard_promotion
def fixed_point(
    step: Callable[..., Any], initial: Any, *params: Any, tol: float = 1e-6, max_steps: int = 1000
) -> Solution:
    """Repeats `x = step(x, *params)` until each leaf is within `tol * (1 + max|x|)` of its limit.

    That distance is estimated from how fast the steps shrink. An iterate that only rounding moves
    has converged too, if its last step is within the tolerance.

    If `step` only calls jaxkern kernels on `x`, the whole loop is one CUDA graph, which never
    returns to the host. Otherwise it is a `lax.while_loop`; `explain` says which. Under `vmap` each
    item stops on its own.

    Derivatives are implicit, in `params` and in what `step` closes over, so memory does not grow
    with the steps. They repeat the linearised step under the same limits, and are NaN if that does
    not converge where the value did.

    Args:
      step: gives a pytree with the shapes and dtypes of `x`.
      initial: a pytree of floats or complex numbers.
      params: pytrees of arrays.
      tol: 0 or more.
      max_steps: reaching it, or a value that is not finite, gives `converged=False`.

    >>> root = lambda a: jk.fixed_point(lambda x, a: (x + a / x) / 2, 1.0, a).value
    >>> [round(float(x), 5) for x in jax.value_and_grad(root)(4.0)]
    [2.0, 0.25]
    """
    op = "fixed_point"
    if not callable(step):
        raise TypeError(f"{op}: step must be a function, got {type(step).__name__}")
    tol = arguments.number(op, "tol", tol)
    max_steps = arguments.count(op, "max_steps", max_steps, maximum=arguments.INT32_MAX)
    initial_leaves, tree = jax.tree.flatten(initial)
    if not initial_leaves:
        raise ValueError(f"{op}: initial has no arrays")
    leaves = [arguments.floats(op, "initial", x, also=["complex"]) for x in initial_leaves]
    # As constants of the step, each new number would be a new program.
    params = jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float | np.floating) else x, params
    )

    def flat_step(leaves: Leaves) -> Leaves:
        results, result_tree = jax.tree.flatten(step(jax.tree.unflatten(tree, leaves), *params))
        actual, expected = _describe_types(results), _describe_types(leaves)
        if (result_tree, actual) != (tree, expected):
            raise TypeError(
                f"{op}: step must give {jax.tree.unflatten(tree, expected)}, as initial is, "
                f"got {jax.tree.unflatten(result_tree, actual)}"
            )
        return results

    # A weakly typed state would take on the parameters' dtype after one step.
    leaves = [lax.convert_element_type(x, x.dtype) for x in leaves]
    traced, consts = TracedFunction.of(flat_step, leaves)
    if jax.sharding.get_abstract_mesh().manual_axes:  # The state varies wherever the step does.
        leaves = sharding.vary_together([*leaves, *map(jnp.asarray, consts)])[: len(leaves)]
        traced, consts = TracedFunction.of(flat_step, leaves)
    solver = _solver_for(step, traced)
    solution = solver(tol, max_steps, [jnp.asarray(x) for x in consts], leaves)
    return dataclasses.replace(solution, value=jax.tree.unflatten(tree, solution.value))


def _solver_for(step: Callable[..., Any], traced: TracedFunction) -> Callable[..., Solution]:
    """A jitted function, which is kept while `step` lives and traces to the same program."""
    owner = getattr(step, "__func__", step)  # Each access to a method makes a new object.
    if id(owner) not in _SOLVERS:
        try:
            weakref.finalize(owner, _SOLVERS.pop, id(owner), None)
        except TypeError:
            return functools.partial(_fixed_point, traced)
    solvers = _SOLVERS.setdefault(id(owner), collections.deque(maxlen=_MAX_SOLVERS_PER_STEP))
    for known, solver in list(solvers):
        if _jaxpr.is_same_program(known.jaxpr, traced.jaxpr):
            return solver
    solver = jax.jit(functools.partial(_fixed_point, traced), static_argnums=(0, 1), inline=True)
    solvers.append((traced, solver))
    return solver


def _fixed_point(
    step: TracedFunction, tol: float, max_steps: int, consts: Leaves, leaves: Leaves
) -> Solution:
    solution = named(
        "fixed_point", _solve(step, tol, max_steps, *lax.stop_gradient((consts, leaves)))
    )
    value = _implicit(step, tol, max_steps, consts, solution.value, solution.converged)
    return dataclasses.replace(solution, value=value)


def _describe_types(leaves: Leaves) -> list[str]:
    return [f"{jnp.result_type(x)}{list(jnp.shape(x))}" for x in leaves]


def _is_cheap(step: _jaxpr.Jaxpr) -> bool:
    """Whether a step takes a GPU less time than the host's look at a loop's condition does."""
    equations = list(_jaxpr.equations(step))
    types = [x for eqn in equations for side in _jaxpr.equation_types(eqn) for x in side]
    return (
        not step.effects
        and len(equations) <= _MAX_CHEAP_EQUATIONS
        and all(x.size <= _MAX_CHEAP_ELEMENTS for x in types)
        and not any(map(_jaxpr.may_loop, equations))
    )


def _by_while_loop(
    step: TracedFunction, tol: float, max_steps: int, consts: Leaves, leaves: Leaves
) -> Solution:
    is_unrolled = compat.platform_of() == "cuda" and _is_cheap(step.jaxpr)
    last = iteration.iterate(
        functools.partial(step, consts), leaves, tol, max_steps, is_unrolled=is_unrolled
    )
    return Solution(last.value, last.changes.max(), last.steps, last.converged)


def _solve(
    step: TracedFunction, tol: float, max_steps: int, consts: Leaves, leaves: Leaves
) -> Solution:
    """The solution, with a list of leaves as its value."""
    lowered_step = step.for_lowering()
    # A step that is not all kernels stays an ordinary loop, which XLA can shard.
    if reason := _reason_for_plain_loop(lowered_step, max_steps, consts, leaves):
        solution = _by_while_loop(step, tol, max_steps, consts, leaves)
        return note("fixed_point", leaves[0], f"lax.while_loop, because {reason}", solution)
    op = _op(lowered_step, tol, max_steps, consts, leaves)
    *value, residual, steps, converged = apply(
        op, {f"x{i}": x for i, x in enumerate([*leaves, *consts])}
    )
    return Solution(value, residual, steps, converged)


def _reason_for_plain_loop(
    step: Step, max_steps: int, consts: Leaves, leaves: Leaves
) -> str | None:
    if any(map(_may_be_sharded, leaves)):
        return "the state may be sharded"
    if settings.choice.value == "reference":
        return "the implementation is 'reference'"
    if max_steps == 0:
        return "there are no steps"
    return while_graph.unsupported_reason(step, consts, leaves)


def _may_be_sharded(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    has_auto_axis = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return has_auto_axis or any(sharding.num_shards(x, axis) > 1 for axis in range(x.ndim))


def _op(step: TracedFunction, tol: float, max_steps: int, consts: Leaves, leaves: Leaves) -> Op:
    num_leaves = len(leaves)
    residual_dtype = jnp.result_type(*(accum_dtype(x.dtype) for x in leaves))
    outcome = [jax.ShapeDtypeStruct((), dtype) for dtype in (residual_dtype, jnp.int32, jnp.bool)]
    signature, sizes = signature_for([*leaves, *consts], [*leaves, *outcome])

    def definition(**inputs: jax.Array) -> Solution:
        operands = list(inputs.values())
        return _by_while_loop(step, tol, max_steps, operands[num_leaves:], operands[:num_leaves])

    graph = while_graph.WhileGraph(step, num_leaves, tol, max_steps)
    calls = [call.fingerprint for call, _ in rules.calls_in(step.jaxpr)]
    return Op(
        name="fixed_point",
        signature=signature,
        definition=definition,
        implementations={
            "fwd": [
                Implementation(graph.run, graph.check, "one CUDA graph with a WHILE node"),
                Implementation(reference.run_on_shard, name="lax.while_loop"),
            ]
        },
        derived_sizes=lambda _: sizes,
        digest=cache.digest(str(step.jaxpr), calls, tol, max_steps),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _implicit(
    step: Step, tol: float, max_steps: int, consts: Leaves, value: Leaves, converged: jax.Array
) -> Leaves:
    """`value`, with the derivative that the implicit function theorem gives it."""
    return value


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _implicit_jvp(
    step: Step, tol: float, max_steps: int, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Leaves, Leaves]:
    """dx = J dx + b, where J is the step's Jacobian in x, and b is its tangent at a fixed x."""
    consts, _, converged = primals
    value = _implicit(step, tol, max_steps, *primals)
    d_consts = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}

    def step_at(point: dict[int, jax.Array]) -> Leaves:
        return step([point.get(i, x) for i, x in enumerate(consts)], value)

    _, b = jax.jvp(step_at, ({i: consts[i] for i in d_consts},), (d_consts,))
    if len(b) > 1 and d_consts:
        # custom_linear_solve cannot be transposed unless every leaf of b depends on a tangent.
        zero = jnp.where(False, next(iter(d_consts.values())), 0).sum().real
        b = [x + zero.astype(x.dtype) for x in b]
    _, jacobian = jax.linearize(functools.partial(step, consts), value)
    # A cotangent may have any scale, so this tolerance is relative, and no finer than rounding.
    tol = max(tol, *(4 * float(jnp.finfo(x.dtype).eps) for x in value))

    def solve_by_iteration(linear: Callable[[Leaves], Leaves], b: Leaves) -> Leaves:
        last = iteration.iterate(
            lambda x: list(map(jnp.add, linear(x), b)), b, tol, max_steps, is_relative=True
        )
        # A leaf that is only the rounding noise of the others has not failed.
        change, scale = last.changes.max(), last.scales.max()
        # The first change is about `b`, and the error has shrunk by as much as the changes have.
        scale = jnp.minimum(scale, 10 * iteration.max_norms(b).max())
        is_close = jnp.isfinite(change) & (change <= min(_DERIVATIVE_SLACK * tol, 0.1) * scale)
        has_failed = converged & ~(last.converged | is_close)
        return [jnp.where(has_failed, jnp.nan, x) for x in last.value]

    def transposed_jacobian(x: Leaves) -> Leaves:
        return jax.linear_transpose(jacobian, value)(x)[0]

    return value, lax.custom_linear_solve(
        lambda x: list(map(jnp.subtract, x, jacobian(x))),
        b,
        solve=lambda _, b: solve_by_iteration(jacobian, b),
        transpose_solve=lambda _, b: solve_by_iteration(transposed_jacobian, b),
    )
