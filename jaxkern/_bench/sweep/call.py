"""One drawn call of an op, and the workload that times it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.workload import TF32_TOLERANCE, Function, Workload, f32, normal_like


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of the public function `op`.

    Attributes:
      arrays: makes the positional arguments.
      plain: formulations in plain JAX, with the op's signature. The op's own definition is timed
        beside them, and the fastest counts.
      plain_if_supported: more of them, which may refuse the call while they are traced.
      optional: makes each array that is passed by keyword.
      options: the other keywords.
      remarks: what else the row's name must say.
      result: takes what a caller would use from the op's results.
      ours: replaces the public function.
      flops, view, tolerance: as in `Workload`.
    """

    op: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    arrays: Callable[[], tuple[Any, ...]]
    plain: Sequence[Function]
    _: dataclasses.KW_ONLY
    plain_if_supported: Sequence[Function] = ()
    optional: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    remarks: Sequence[str] = ()
    result: Function = lambda results: results
    ours: Function | None = None
    is_differentiable: bool = True
    flops: int = 0
    view: Function | None = None
    tolerance: float | None = None

    def transposed(self, *weights: int) -> "Call":
        """The same call with `transposed=True`, on the weights at these positions."""

        def swapped(args: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(x.mT if i in weights else x for i, x in enumerate(args))

        def on_stored(f: Function) -> Function:
            return lambda *args, transposed, **options: f(*swapped(args), **options)

        return dataclasses.replace(
            self,
            arrays=lambda: swapped(self.arrays()),
            plain=list(map(on_stored, self.plain)),
            options={**self.options, "transposed": True},
        )

    def workload(self, with_gradients: bool) -> Workload:
        op = self.ours or getattr(jk, self.op)
        with_gradients &= self.is_differentiable

        def definition(*args: Any, **kwargs: Any) -> Any:
            with jk.implementation("reference"):
                return op(*args, **kwargs)

        def side(f: Function) -> Function:
            def value(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                return self.result(f(*args, **kwargs, **self.options))

            return _value_and_gradients(value) if with_gradients else value

        def arguments() -> tuple[Any, ...]:
            inputs = self.arrays(), {name: make() for name, make in self.optional.items()}
            if not with_gradients:
                return inputs
            results = jax.eval_shape(lambda x, y: self.result(op(*x, **y, **self.options)), *inputs)
            return *inputs, normal_like(results)

        def view(result: Any, args: tuple[Any, ...], *_: Any) -> Any:
            if self.view is None:
                return result
            return (
                (self.view(result[0], *args), result[1])
                if with_gradients
                else self.view(result, *args)
            )

        options = [k if v is True or callable(v) else f"{k}={v}" for k, v in self.options.items()]
        supported = [f for f in map(side, self.plain_if_supported) if _accepts(f, arguments)]
        uses_tf32 = self.flops and self.dtype == f32
        return Workload(
            op=self.op,
            mode=" ".join(
                [
                    "value_and_grad" if with_gradients else "fwd",
                    *self.optional,
                    *options,
                    *self.remarks,
                ]
            ),
            shape=self.shape,
            dtype=self.dtype,
            ours=side(op),
            plain=[*map(side, (*self.plain, definition)), *supported],
            arguments=arguments,
            flops=self.flops,
            view=view,
            tolerance=self.tolerance or (TF32_TOLERANCE if uses_tf32 else None),
            has_floor=False,
        )


def _accepts(f: Function, arguments: Function) -> bool:
    try:
        jax.eval_shape(lambda: f(*arguments()))
    except (NotImplementedError, ValueError, RuntimeError):
        return False
    return True


def _value_and_gradients(f: Function) -> Function:
    """`f`, and its gradient for each argument that is a float."""

    def both(args: tuple[Any, ...], kwargs: dict[str, Any], cotangents: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.inexact)}

        def of_floats(varied: dict[int, jax.Array]) -> Any:
            return f(*jax.tree.unflatten(tree, [varied.get(i, x) for i, x in enumerate(leaves)]))

        results, pullback = jax.vjp(of_floats, floats)
        # In a model, other layers run between the two passes.
        results, pullback, cotangents = jax.lax.optimization_barrier(
            (results, pullback, cotangents)
        )
        return results, pullback(cotangents)

    return both


def documents(shape: tuple[int, int]) -> jax.Array:
    """Segment ids that pack about four documents into each sequence."""
    return jnp.cumsum(jax.random.uniform(jax.random.key(0), shape) < 3 / shape[1], 1)
