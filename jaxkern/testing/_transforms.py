"""The transforms that `check` applies. Each turns a function into another of the same arguments.

Whatever else a transform needs, it makes from those arguments or from fixed numbers that every
dtype holds exactly. So an op and its float64 reference get the very same problem.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Function = Callable[..., Any]


def is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _noise(like: Any, seed: int) -> jax.Array:
    """Multiples of 1/64 in [-2, 2], which bfloat16 holds, and zeros throughout the second row."""
    parts = np.random.default_rng(seed).integers(-128, 129, (2, *like.shape)) / 64
    if like.ndim and like.shape[0] > 2:
        parts[:, 1] = 0
    is_complex = jnp.issubdtype(like.dtype, jnp.complexfloating)
    return jnp.asarray(parts[0] + 1j * parts[1] if is_complex else parts[0], like.dtype)


def _stacked(x: jax.Array, count: int, axis: int = 0) -> jax.Array:
    """`count` different, equally valid versions of `x`."""
    return jnp.stack([jnp.roll(x, shift) for shift in range(count)], axis)


def _subsets(indices: Sequence[int]) -> list[tuple[int, ...]]:
    """All of them together, and each alone."""
    return list(dict.fromkeys([tuple(indices), *((i,) for i in indices)]))


def _floats(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(args) if is_inexact(x))


def _restricted(f: Function, args: Sequence[Any], indices: Sequence[int]) -> tuple[Function, tuple]:
    """`f`'s inexact results as a function of some arguments, and those arguments."""

    def restricted(*varied: Any) -> list[jax.Array]:
        replaced = dict(zip(indices, varied, strict=True))
        results = f(*(replaced.get(i, x) for i, x in enumerate(args)))
        return list(filter(is_inexact, jax.tree.leaves(results)))

    return restricted, tuple(args[i] for i in indices)


def _tangents(arrays: Sequence[Any], seed: int) -> tuple[jax.Array, ...]:
    return tuple(_noise(x, seed + i) for i, x in enumerate(arrays))


def pushforward(f: Function, indices: Sequence[int] | None = None, seed: int = 100) -> Function:
    """The tangents of `f` for fixed input tangents."""

    def tangents(*args: Any) -> Any:
        g, point = _restricted(f, args, indices or _floats(args))
        return jax.jvp(g, point, _tangents(point, seed))[1]

    return tangents


def pullback(f: Function, indices: Sequence[int] | None = None, seed: int = 200) -> Function:
    """The gradients of `f` for fixed cotangents."""

    def gradients(*args: Any) -> Any:
        g, point = _restricted(f, args, indices or _floats(args))
        results, pull = jax.vjp(g, *point)
        return pull(list(_tangents(results, seed)))

    return gradients


def _jvp(f: Function) -> Function:
    return lambda *args: [pushforward(f, subset)(*args) for subset in _subsets(_floats(args))]


def _grad(f: Function) -> Function:
    def gradients(*args: Any) -> list[Any]:
        results = [pullback(f, subset)(*args) for subset in _subsets(_floats(args))]
        outputs = jax.tree.leaves(jax.eval_shape(f, *args))
        for i in _floats(outputs) if len(outputs) > 1 else ():
            results.append(pullback(lambda *args, i=i: jax.tree.leaves(f(*args))[i])(*args))
        return results

    return gradients


def _linearize(f: Function) -> Function:
    def twice(*args: Any) -> list[Any]:
        g, point = _restricted(f, args, _floats(args))
        results, linear = jax.linearize(g, *point)
        return [results, *(linear(*_tangents(point, seed)) for seed in (300, 400))]

    return twice


def _mapped(f: Function, indices: Sequence[int], count: int, last: bool = False) -> Function:
    """`f` over `count` versions of some arguments, stacked on their first or last axis."""

    def mapped(*args: Any) -> Any:
        axes = tuple(x.ndim * last if i in indices else None for i, x in enumerate(args))
        stacks = [
            x if a is None else _stacked(x, count, a) for x, a in zip(args, axes, strict=True)
        ]
        return jax.vmap(f, axes)(*stacks)

    return mapped


def _vmap(f: Function) -> Function:
    def each_way(*args: Any) -> list[Any]:
        subsets = _subsets(range(len(args)))
        return [_mapped(f, subset, 3, last=i % 2 == 0)(*args) for i, subset in enumerate(subsets)]

    return each_way


def _nested_vmap(f: Function) -> Function:
    def nested(*args: Any) -> list[Any]:
        ends = dict.fromkeys(itertools.permutations([(0,), (len(args) - 1,)]))
        return [_mapped(_mapped(f, inner, 2), outer, 3)(*args) for inner, outer in ends]

    return nested


def _vmap_of_derivative(derivative: Callable[[Function, Any], tuple[Function, Any]]) -> Function:
    """Per-example derivatives, then many tangents at one point, as in a Jacobian."""

    def transform(f: Function) -> Function:
        def linear_map(*args: Any) -> tuple[Function, Any]:
            return derivative(*_restricted(f, args, _floats(args)))

        def one(*args: Any) -> Any:
            linear, tangent = linear_map(*args)
            return linear(tangent)

        def both(*args: Any) -> list[Any]:
            linear, tangent = linear_map(*args)
            many = jax.tree.map(lambda x: _stacked(x, 3), tangent)
            return [_mapped(one, (0,), 3)(*args), jax.vmap(linear)(many)]

        return both

    return transform


def _forward_map(g: Function, point: Any) -> tuple[Function, Any]:
    return (lambda tangents: jax.jvp(g, point, tangents)[1]), _tangents(point, 500)


def _reverse_map(g: Function, point: Any) -> tuple[Function, Any]:
    results, pull = jax.vjp(g, *point)
    return pull, list(_tangents(results, 600))


def _grad_of_vmap(f: Function) -> Function:
    def gradients(*args: Any) -> list[Any]:
        return [pullback(_mapped(f, (i,), 3))(*args) for i in sorted({0, len(args) - 1})]

    return gradients


def _with_gradient(wrap: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda f: lambda *args: [wrap(f)(*args), pullback(wrap(f))(*args)]


def _scanned(f: Function) -> Function:
    def scanned(first: Any, *rest: Any) -> Any:
        return lax.scan(lambda _, x: (None, f(x, *rest)), None, _stacked(first, 2))[1]

    return scanned


def _branched(f: Function) -> Function:
    def branched(first: Any, *rest: Any) -> Any:
        taken = lax.optimization_barrier(jnp.array(True))
        return lax.cond(taken, lambda: f(first, *rest), lambda: f(jnp.roll(first, 1), *rest))

    return branched


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("batch",), axis_types=(AxisType.Auto,))


def _one_for_each_device(f: Function) -> Function:
    return _mapped(f, (0,), jax.local_device_count())


def _shard_mapped(f: Function) -> Function:
    def mapped(first: Any, *rest: Any) -> Any:
        return jax.shard_map(
            lambda shard, *rest: jax.tree.map(lambda x: x[None], f(shard[0], *rest)),
            mesh=_mesh(),
            in_specs=(PartitionSpec("batch"), *[PartitionSpec()] * len(rest)),
            out_specs=PartitionSpec("batch"),
        )(_stacked(first, jax.local_device_count()), *rest)

    return mapped


def _sharded(f: Function) -> Function:
    def sharded(first: Any, *rest: Any) -> Any:
        stack = _stacked(first, jax.local_device_count())
        stack = lax.with_sharding_constraint(stack, NamedSharding(_mesh(), PartitionSpec("batch")))
        return jax.vmap(lambda x: f(x, *rest))(stack)

    return sharded


@dataclasses.dataclass(frozen=True)
class Transform:
    apply: Callable[[Function], Function]
    order: int = 0  # Of the highest derivative taken.
    equivalent: Callable[[Function], Function] | None = None  # A simpler way to the same results.


TRANSFORMS = {
    "eager": Transform(lambda f: f),
    "jit": Transform(lambda f: f),
    "vmap": Transform(_vmap),
    "nested_vmap": Transform(_nested_vmap),
    "jvp": Transform(_jvp, 1),
    "grad": Transform(_grad, 1),
    "linearize": Transform(_linearize, 1),
    "vmap_of_grad": Transform(_vmap_of_derivative(_reverse_map), 1),
    "grad_of_vmap": Transform(_grad_of_vmap, 1),
    "vmap_of_jvp": Transform(_vmap_of_derivative(_forward_map), 1),
    "hessian": Transform(lambda f: pushforward(pullback(f)), 2),
    "grad_of_jvp": Transform(lambda f: pullback(pushforward(f)), 2),
    "grad_of_grad": Transform(lambda f: pullback(pullback(f), seed=700), 2),
    "checkpoint": Transform(_with_gradient(jax.checkpoint), 1),
    "scan": Transform(_with_gradient(_scanned), 1),
    "cond": Transform(_with_gradient(_branched), 1),
    "shard_map": Transform(_with_gradient(_shard_mapped), 1, _with_gradient(_one_for_each_device)),
    "sharded": Transform(_with_gradient(_sharded), 1, _with_gradient(_one_for_each_device)),
}
