"""Checks and times the sides of one workload: jaxkern, plain JAX and the peers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.figures import Figures, Row
from jaxkern._bench.peers import torch_calls
from jaxkern._bench.peers.peer import Peer
from jaxkern._bench.workload import Function, Workload
from jaxkern._measure import jitted, timer
from jaxkern.testing._compare import tolerance_for

_TURNS = 5
# For programs that are not timed. Tuning them would lengthen a run for nothing.
_untuned = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
_Side = tuple[Function, tuple[Any, ...]]  # A function and its arguments.


def on_gpu() -> bool:
    return jax.default_backend() != "cpu"


def _relative_error(view: Function, ours: Any, plain: Any, args: tuple[Any, ...]) -> jax.Array:
    ours, plain = view(ours, *args), view(plain, *args)

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (a, b))
        return jnp.sqrt(jnp.sum((a - b) ** 2) / (jnp.sum(b**2) + 1e-30))

    return jnp.stack(list(map(error, jax.tree.leaves(ours), jax.tree.leaves(plain)))).max()


class Programs:
    """A workload's functions, jitted once so that compiling can be done ahead."""

    def __init__(self, workload: Workload, with_peers: bool = False) -> None:
        self.workload = workload
        self.arguments = _untuned(workload.arguments)
        self.error = _untuned(functools.partial(_relative_error, workload.view))
        self.ours, *self.plain = (jitted(f) for f in (workload.ours, *workload.plain))
        self.peers = [
            peer if peer.uses_torch else peer.transformed(jitted)
            for peer in workload.peers
            if with_peers and peer.is_available
        ]

    def lower(self) -> Iterator[jax.stages.Lowered]:
        arguments = self.arguments.lower()
        calls = [f.lower(*arguments.out_info) for f in (self.ours, *self.plain)]
        yield from (arguments, *calls)
        yield self.error.lower(calls[0].out_info, calls[0].out_info, arguments.out_info)
        for peer in self.peers:
            if not peer.uses_torch:
                with contextlib.suppress(Exception):  # `measure` reports a refusal.
                    own_args = jax.eval_shape(peer.to_layout, *arguments.out_info)
                    yield jitted(peer.function).lower(*own_args)

    def _check(self, result: Any, args: tuple[Any, ...], peer: Peer | None = None) -> None:
        workload = self.workload
        name, tolerance = (peer.name, peer.tolerance) if peer else ("plain JAX", None)
        usual = tolerance_for([jnp.zeros((), workload.dtype)]) * (4 if workload.is_model else 1)
        error = float(self.error(self.ours(*args), result, args))
        if not error <= (tolerance or workload.tolerance or usual):
            raise AssertionError(f"differs from {name} by {error:.1e} in relative norm")

    def _take_turns(self, sides: list[_Side]) -> list[jk.Measurement]:
        """A CPU's speed drifts over seconds, as does a card's at its power limit."""
        turns = _TURNS if self.workload.flops or not on_gpu() else 1
        timers = [timer(f, *args) for f, args in sides]
        rounds = [[measure() for measure in timers] for _ in range(turns)]
        return [
            sorted(side, key=lambda m: m.seconds)[turns // 2] for side in zip(*rounds, strict=True)
        ]

    def time_in_torch(self, peer: Peer, args: tuple[Any, ...]) -> float:
        with torch_calls.recording() as calls:
            self._check(peer.function(*args), args, peer)
            return sum(call.seconds(backward_only=self.workload.mode == "vjp") for call in calls)

    def measure(self, figures: Figures) -> Row:
        workload, args = self.workload, self.arguments()
        for plain in self.plain:
            self._check(plain(*args), args)

        jax_peers, peer_seconds, peer_failures = {}, {}, {}
        for peer in self.peers:
            try:
                if peer.uses_torch:
                    peer_seconds[peer.name] = self.time_in_torch(peer, args)
                else:
                    own_args = peer.to_layout(*args)
                    self._check(peer.from_layout(peer.function(*own_args)), args, peer)
                    jax_peers[peer.name] = peer.function, own_args
            except Exception as error:  # A peer may refuse a shape or a card in any way.
                peer_failures[peer.name] = f"{type(error).__name__}: {first_line(error)}"

        sides: list[_Side] = [(f, args) for f in (self.ours, *self.plain)]
        ours, *others = self._take_turns([*sides, *jax_peers.values()])
        plains, peers = others[: len(self.plain)], others[len(self.plain) :]
        peer_seconds |= {name: m.seconds for name, m in zip(jax_peers, peers, strict=True)}
        best = min(plains, key=lambda m: m.seconds)
        traffic = ours.bytes_per_second * ours.seconds + workload.extra_bytes
        floor = max(
            traffic / figures.copy_bytes_per_second,
            workload.exponentials / figures.exponentials_per_second,
            workload.flops / figures.flops_per_second,
        )
        return Row(
            workload.name,
            ours.seconds,
            best.seconds,
            None if workload.is_model or not workload.has_floor else floor,
            ours.scratch_bytes,
            best.scratch_bytes,
            [measured.seconds for measured in plains],
            peer_seconds,
            peer_failures,
        )


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
