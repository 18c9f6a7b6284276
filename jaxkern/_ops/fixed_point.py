"""Iterates to a fixed point, and differentiates it implicitly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._authoring import cache
from jaxkern._ops import loop_graph
from jaxkern._ops.solution import Solution
from jaxkern._primitive import Op, apply, arguments, rules, setting, sharding, wide
from jaxkern._primitive.closure import Closed
from jaxkern._primitive.explain import note
from jaxkern._primitive.signature import for_arrays

Leaves = list[jax.Array]
Step = Callable[[Leaves, Leaves], Leaves]  # From the consts and the state to the next state.
_SLACK = 100  # How far a derivative's own iteration may end from its tolerance.


def fixed_point(
    step: Callable[..., Any], initial: Any, *params: Any, tol: float = 1e-6, max_steps: int = 1000
) -> Solution:
    """Repeats `x = step(x, *params)` until `max|Δx| <= tol * (1 + max|x|)`.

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
    max_steps = arguments.count(op, "max_steps", max_steps, most=2**31 - 1)
    given, tree = jax.tree.flatten(initial)
    if not given:
        raise ValueError(f"{op}: initial has no arrays")
    leaves = [arguments.floats(op, "initial", x, also=["complex"]) for x in given]

    def flat(leaves: Leaves) -> Leaves:
        found, own_tree = jax.tree.flatten(step(jax.tree.unflatten(tree, leaves), *params))
        got, wanted = (
            [f"{jnp.result_type(x)}{list(jnp.shape(x))}" for x in own] for own in (found, leaves)
        )
        if (own_tree, got) != (tree, wanted):
            raise TypeError(
                f"{op}: step must give {jax.tree.unflatten(tree, wanted)}, as initial is, "
                f"got {jax.tree.unflatten(own_tree, got)}"
            )
        return found

    # A weak type would follow the parameters'.
    leaves = [lax.convert_element_type(x, x.dtype) for x in leaves]
    closed, consts = Closed.of(flat, leaves)
    if jax.sharding.get_abstract_mesh().manual_axes:  # The state varies wherever the step does.
        leaves = sharding.align([*leaves, *map(jnp.asarray, consts)])[: len(leaves)]
        closed, consts = Closed.of(flat, leaves)
    consts = list(map(jnp.asarray, consts))
    value, *outcome = _solve(closed, tol, max_steps, *lax.stop_gradient((consts, leaves)))
    value = _implicit(closed, tol, max_steps, consts, value, outcome[-1])
    return Solution(jax.tree.unflatten(tree, value), *outcome)


def _largest(leaves: Sequence[jax.Array]) -> jax.Array:
    """XLA's maximum over many elements may drop a NaN, so those count as infinite."""
    sizes = (jnp.nan_to_num(jnp.abs(x), nan=jnp.inf, posinf=jnp.inf).max(initial=0) for x in leaves)
    return functools.reduce(jnp.maximum, sizes)


def _loop(
    step: Callable[[Leaves], Leaves], leaves: Leaves, tol: float, max_steps: int, floor: float = 1
) -> Any:
    """The value, residual, steps and convergence, and the size of the value."""

    def widened(leaves: Leaves) -> Leaves:
        return [x.astype(wide(x.dtype)) for x in leaves]

    def goes_on(state: Any) -> jax.Array:
        _, change, steps, converged, _ = state
        return ~converged & (steps < max_steps) & ((steps == 0) | jnp.isfinite(change))

    def advance(state: Any) -> Any:
        moved = step(state[0])
        change = _largest([a - b for a, b in zip(widened(moved), widened(state[0]), strict=True)])
        size = _largest(widened(moved))
        return (
            moved,
            change,
            state[2] + 1,
            jnp.isfinite(change) & (change <= tol * (floor + size)),
            size,
        )

    zero = jnp.zeros_like(_largest(widened(leaves)))
    return lax.while_loop(
        goes_on, advance, (leaves, zero + jnp.inf, zero.astype(jnp.int32), zero > 0, zero)
    )


def _solve(step: Closed, tol: float, max_steps: int, consts: Leaves, leaves: Leaves) -> Any:
    def by_while_loop(step: Step, consts: Leaves, leaves: Leaves) -> Any:
        return _loop(functools.partial(step, consts), leaves, tol, max_steps)[:-1]

    lowered = step.invariant()
    reason = loop_graph.obstacle(lowered, consts, leaves) if max_steps else "there are no steps"
    if setting.chosen.value == "reference":
        reason = "the implementation is 'reference'"
    if any(size > 1 for x in leaves for size in _shards_of(x)):
        reason = "the state may be sharded"
    if reason:
        value, *outcome = by_while_loop(step, consts, leaves)
        return note("fixed_point", value[0], f"lax.while_loop, because {reason}", value), *outcome

    count, operands = len(leaves), [*leaves, *consts]
    residual = jnp.result_type(*(wide(x.dtype) for x in leaves))
    outcome = [jax.ShapeDtypeStruct((), dtype) for dtype in (residual, jnp.int32, jnp.bool)]
    signature, sizes = for_arrays(operands, [*leaves, *outcome])

    def definition(**inputs: jax.Array) -> Any:
        given = list(inputs.values())
        return by_while_loop(lowered, given[count:], given[:count])

    graph = loop_graph.LoopGraph(lowered, count, tol, max_steps)
    calls = [call.fingerprint for call, _ in rules.calls_in(lowered.jaxpr)]
    digest = cache.digest(str(lowered.jaxpr), calls, tol, max_steps)
    op = Op(
        "fixed_point",
        signature,
        definition,
        graph,
        derived_sizes=lambda _: sizes,
        source_digest=digest,
    )
    found = apply(op, {f"x{i}": x for i, x in enumerate(operands)})
    return found[:count], *found[count:]


def _shards_of(x: jax.Array) -> list[int]:
    """The sizes of the mesh axes that divide `x`, or that XLA may divide it over."""
    mesh = jax.typeof(x).sharding.mesh
    return [
        *(sharding.shards_along(x, i) for i in range(x.ndim)),
        *(mesh.shape[a] for a in mesh.auto_axes),
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _implicit(
    step: Step, tol: float, max_steps: int, consts: Leaves, value: Leaves, converged: Any
) -> Leaves:
    return value


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
def _implicit_jvp(step: Step, tol: float, max_steps: int, primals: Any, tangents: Any) -> Any:
    """dx = J dx + b, where J is the step's Jacobian in x, and b its tangent at a fixed x."""
    (consts, _, converged), value = primals, _implicit(step, tol, max_steps, *primals)
    moving = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}

    def at(point: dict[int, jax.Array]) -> Leaves:
        return step([point.get(i, x) for i, x in enumerate(consts)], value)

    _, b = jax.jvp(at, ({i: consts[i] for i in moving},), (moving,))
    _, jacobian = jax.linearize(functools.partial(step, consts), value)
    # Relative, since a cotangent may have any scale, and no finer than rounding allows.
    tol = max(tol, *(4 * float(jnp.finfo(x.dtype).eps) for x in value))

    def repeat(linear: Callable[[Leaves], Leaves], b: Leaves) -> Leaves:
        found, change, _, _, size = _loop(
            lambda x: list(map(jnp.add, linear(x), b)), b, tol, max_steps, 0
        )
        is_wrong = converged & ~(change / size <= min(_SLACK * tol, 0.1)) & (change != 0)
        return [jnp.where(is_wrong, jnp.nan, x) for x in found]

    return value, lax.custom_linear_solve(
        lambda x: list(map(jnp.subtract, x, jacobian(x))),
        b,
        lambda _, b: repeat(jacobian, b),
        lambda _, b: repeat(lambda x: jax.linear_transpose(jacobian, b)(x)[0], b),
    )
