"""What a workload is, and the passes that one op gives."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._bench.peers.peer import Peer

Function = Callable[..., Any]

bf16, f16, f32, f64 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
# For float32 matmuls. On a GPU each side rounds its operands to 11 bits.
TF32_TOLERANCE = 5e-3
_SHORT_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row of the bench.

    Attributes:
      plain: formulations in plain JAX. The fastest counts.
      arguments: makes the arguments, which take too much memory to keep.
      extra_bytes: what must move besides one pass over the arguments and results.
      exponentials: how many it must evaluate, where they and not memory may set the floor.
      flops: the floating-point operations of its matmuls.
      view: maps a result and the arguments to what both sides must agree on, if not on all.
      is_model: a whole model has no single floor, and rounding builds up over its layers.
      tolerance: of the comparison, where plain JAX is far less exact than its dtype.
      has_floor: False where latency bounds it, and no rate does.
      peers: other libraries' versions.
    """

    op: str
    mode: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    ours: Function
    plain: Sequence[Function]
    arguments: Callable[[], tuple[Any, ...]]
    extra_bytes: int = 0
    exponentials: int = 0
    flops: int = 0
    view: Function = lambda result, *args: result
    is_model: bool = False
    tolerance: float | None = None
    has_floor: bool = True
    peers: Sequence[Peer] = ()

    def precision(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64(self.dtype == jnp.float64)

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.op} {self.mode} {shape} {_SHORT_NAMES[jnp.dtype(self.dtype).name]}"

    def vjp(self) -> "Workload":
        """The gradients from the inputs and a cotangent, with whatever forward work they need."""

        def arguments() -> tuple[Any, ...]:
            inputs = self.arguments()
            return inputs, normal_like(jax.eval_shape(self.ours, *inputs))

        return self.derived("vjp", lambda f: lambda x, d_y: jax.vjp(f, *x)[1](d_y), arguments)

    def with_gradients(self) -> "Workload":
        """The value, and the gradients for that value as a cotangent that XLA cannot fuse with."""

        def transform(f: Function) -> Function:
            def both(*args: jax.Array) -> Any:
                floats = [x for x in args if jnp.issubdtype(x.dtype, jnp.inexact)]
                out, pullback = jax.vjp(lambda *varied: f(*varied, *args[len(floats) :]), *floats)
                return out, pullback(jax.lax.optimization_barrier(out))

            return both

        return self.derived(self.mode.replace("fwd", "value_and_grad"), transform, self.arguments)

    def jvp(self) -> "Workload":
        """The tangent alone, from the inputs and a tangent for each that is a float."""

        def arguments() -> tuple[Any, ...]:
            inputs = self.arguments()
            return inputs, normal_like([x for x in inputs if jnp.issubdtype(x.dtype, jnp.inexact)])

        def tangent(f: Function) -> Function:
            return lambda x, d_x: jax.jvp(
                lambda *varied: f(*varied, *x[len(d_x) :]), list(x[: len(d_x)]), d_x
            )[1]

        return self.derived("jvp", tangent, arguments)

    def derived(
        self, mode: str, transform: Callable[[Function], Function], arguments: Function
    ) -> "Workload":
        plain = [transform(f) for f in self.plain]
        # No peer has forward mode.
        peers = [] if mode == "jvp" else [peer.transformed(transform) for peer in self.peers]
        return dataclasses.replace(
            self,
            mode=mode,
            ours=transform(self.ours),
            plain=plain,
            arguments=arguments,
            peers=peers,
        )


def with_command_buffer_loops(f: Function) -> Function:
    """`f`, with XLA asked to put its loops in CUDA graphs."""
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
    }
    return jax.jit(f, compiler_options=options)


def tensor_core_cost(dtype: DTypeLike) -> int:
    """Of a flop, in those that the matmul rate counts. On a GPU, TF32 has half of that rate."""
    return 2 if dtype == f32 and jax.default_backend() != "cpu" else 1


def accumulator(dtype: DTypeLike) -> DTypeLike:
    return jnp.promote_types(dtype, f32)


def widened(x: jax.Array) -> jax.Array:
    return x.astype(accumulator(x.dtype))


_seeds = itertools.count()


def _key() -> jax.Array:
    return jax.random.key(next(_seeds))


def normal(shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    return jax.random.normal(_key(), shape, dtype)


def integers(shape: Sequence[int], below: int) -> jax.Array:
    return jax.random.randint(_key(), shape, 0, below)


def uniform(shape: Sequence[int]) -> jax.Array:
    return jax.random.uniform(_key(), shape)


def normal_like(tree: Any) -> Any:
    return jax.tree.map(lambda x: normal(x.shape, x.dtype), tree)
