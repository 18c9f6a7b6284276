"""Runs a pass on float32 arrays by the float16 kernels.

float16 has the 11 significant bits of TF32, which XLA's matmuls use by default, but little range.
So each head of each array is divided by a power of two, in a way that leaves the recurrence as it
was. With `x = 2^e[x] x'`:

    e[state] = e[value] + e[key],  or for the delta rule  e[value] - e[key] with e[beta] = -2 e[key]
    e[out] = e[query] + e[state]

A tangent has its primal's exponent, and a cotangent the negative, each plus a common shift. If
one head's steps differ by more than float16 can span, or a result overflows, the pass runs again
in float32.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.powers_of_two import exponent_above, is_within, largest_of, log2_max, power_of_two
from jaxkern._ops.scan.linear_attention.problem import Operands, Pass
from jaxkern._primitive import Arrays

_TOP_EXPONENT = 15  # Every sum that the kernels round is meant to stay under 2^15.
_BOTTOM_EXPONENT = -13  # Under this, a row would begin to lose bits.
_MIN_DERIVATIVE_EXPONENT = -10  # The same for a head's largest tangent or cotangent.
_MIN_LOG2_DECAY = -64  # It forgets all that matters, and keeps the sums of decays accurate.
_HARMLESS_GROWTH = 8  # A cotangent of 1 may be summed over 2^8 steps before it must be smaller.
_IN_FLOAT16 = "query", "key", "value", "out"


def _log2_by_head(name: str, x: jax.Array) -> jax.Array:
    """The logarithm of each head's largest element, as `[groups, items, heads]`."""
    if name.removeprefix("d_") in ("initial", "state"):
        return log2_max(x, (-2, -1))
    return log2_max(x.reshape(*x.shape[:4], -1)).max(2)


def _scaled(name: str, x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2^exponent` by head, in two steps since that power may be out of range."""
    is_state = name.removeprefix("d_") in ("initial", "state")
    exponent = exponent if is_state else exponent[:, :, None]
    exponent = lax.expand_dims(exponent, range(exponent.ndim, x.ndim))
    half = exponent // 2
    # This rounds nothing, but keeps XLA from multiplying the two powers first.
    partly = lax.reduce_precision(x * power_of_two(half), 8, 23)
    return partly * power_of_two(exponent - half)


@dataclasses.dataclass(frozen=True)
class _Scaling:
    """The exponents of one call. Each is `[groups, items, heads]`.

    Attributes:
      growth: the logarithm of how far the state may outgrow the largest term of one step.
      fits: whether float16 spans the sizes of all steps.
    """

    x: Operands
    exponents: Arrays
    growth: jax.Array
    fits: jax.Array

    @classmethod
    def of(cls, x: Operands) -> Self:
        arrays, group_size = x.arrays, x.heads // x.key_heads
        query, key = (jnp.repeat(log2_max(arrays[n]), group_size, -1) for n in ("query", "key"))
        e_query, e_key = exponent_above(query.max(2)), exponent_above(key.max(2))

        # The size of each step's term of the state, and a bound on the state after that step.
        terms = key + log2_max(arrays["value"])
        if x.is_delta:
            terms += jnp.log2(jnp.abs(arrays["beta"]))
        log2_decay = (arrays["log_decay"].max(-1) / math.log(2)).clip(_MIN_LOG2_DECAY)
        decayed = log2_decay.cumsum(2)
        if x.is_delta:  # A step replaces what the state holds, so the terms do not pile up.
            states = lax.cummax(terms - decayed, 2)
        else:
            states = lax.cumlogsumexp((terms - decayed) * math.log(2), 2) / math.log(2)
        growth = exponent_above((states + decayed).max(2) - terms.max(2))
        if "initial" in arrays:
            states = jnp.maximum(states, _log2_by_head("initial", arrays["initial"])[:, :, None])
        states += decayed
        largest = states.max(2)
        if "initial" in arrays:  # The first step may forget it, but the kernels round it first.
            largest = jnp.maximum(largest, _log2_by_head("initial", arrays["initial"]))
        e_state = exponent_above(largest) - cls.state_top(x)

        # A step that adds nothing may let the state fade away.
        written_states = jnp.where(terms == -jnp.inf, terms, states)
        spans = (query, e_query), (key, e_key), (written_states, e_state)
        fits = jnp.stack(
            [is_within(rows, e[:, :, None] + _BOTTOM_EXPONENT) for rows, e in spans]
        ).all()
        exponents = {
            "query": e_query,
            "key": e_key,
            "value": e_state + e_key if x.is_delta else e_state - e_key,
            "log_decay": jnp.zeros_like(e_key),
            "beta": -2 * e_key,
            "initial": e_state,
            "state": e_state,
            "out": e_query + e_state + math.frexp(x.scale)[1],
        }
        return cls(x, exponents, growth, fits)

    @staticmethod
    def state_top(x: Operands) -> int:
        """The exponent of the scaled state. The kernels sum it along either of its axes."""
        return _TOP_EXPONENT - (max(x.key_width, x.value_width) - 1).bit_length()

    def with_derivatives(self) -> Self:
        """Adds the exponents of this pass's tangents or cotangents, and of its results."""
        sizes = {
            name.removeprefix("d_"): self._for_each_head(_log2_by_head(name, y))
            for name, y in self.x.arrays.items()
            if name.startswith("d_")
        }
        if not sizes:
            return self
        is_tangent = self.x.problem.call.kind == "jvp"
        return self._with_tangents(sizes) if is_tangent else self._with_cotangents(sizes)

    def _with_tangents(self, sizes: Arrays) -> Self:
        """No scaled tangent may outgrow its primal. The heads of a group share one shift."""
        tops = dict.fromkeys(("initial", "value"), self.state_top(self.x) - self.growth)
        tops["log_decay"] = -self.growth
        ratios = {n: size - self.exponents[n] - tops.get(n, 0) for n, size in sizes.items()}
        shift = exponent_above(self._group_max(largest_of(list(ratios.values()))))
        # The state's tangent owes nothing to the query's, which must not drown the others.
        of_state = largest_of([ratio for n, ratio in ratios.items() if n != "query"] or [shift])
        return dataclasses.replace(
            self,
            exponents={
                **self.exponents,
                **{f"d_{n}": e + shift for n, e in self.exponents.items()},
            },
            fits=self.fits & is_within(of_state, shift + _MIN_DERIVATIVE_EXPONENT),
        )

    def _with_cotangents(self, sizes: Arrays) -> Self:
        terms = {name: size + self.exponents[name] for name, size in sizes.items()}
        largest = largest_of(list(terms.values()))
        shift = exponent_above(largest) + (self.growth - _HARMLESS_GROWTH).clip(0)
        common = exponent_above(self._group_max(largest))
        exponents = {
            f"d_{name}": (common if name in ("query", "key") else shift) - e
            for name, e in self.exponents.items()
        }
        # The query's gradient owes nothing to the state's cotangent, which must not drown d_out.
        of_out = terms.get("out", largest)
        return dataclasses.replace(
            self,
            x=dataclasses.replace(self.x, head_weights=power_of_two(shift - common)),
            exponents={**self.exponents, **exponents},
            fits=self.fits & is_within(of_out, exponent_above(largest) + _MIN_DERIVATIVE_EXPONENT),
        )

    def _for_each_head(self, by_head: jax.Array) -> jax.Array:
        return jnp.repeat(by_head, self.x.heads // by_head.shape[-1], -1)

    def _group_max(self, by_head: jax.Array) -> jax.Array:
        return self._for_each_head(
            by_head.reshape(*by_head.shape[:2], self.x.key_heads, -1).max(-1)
        )


def in_float16(run: Pass, run_in_float32: Pass) -> Pass:
    def scaled_run(x: Operands) -> Arrays:
        if x.problem.dtype != jnp.float32:
            return run(x)
        scaling = _Scaling.of(x).with_derivatives()

        def exponent_of(name: str) -> jax.Array:
            is_by_key_head = name.removeprefix("d_") in ("query", "key")
            return scaling.exponents[name][..., :: x.heads // x.key_heads if is_by_key_head else 1]

        def narrowed(name: str, y: jax.Array) -> jax.Array:
            if name == "log_decay":  # Its lowest value marks a reset.
                return y
            y = _scaled(name, y, -exponent_of(name))
            return y.astype(jnp.float16) if name.removeprefix("d_") in _IN_FLOAT16 else y

        arrays = {name: narrowed(name, y) for name, y in x.arrays.items()}
        scale = math.frexp(x.scale)[0]
        found = run(dataclasses.replace(scaling.x, arrays=arrays, scale=scale))
        names = [result.slot.name for result in x.problem.call.results]

        def widened() -> list[jax.Array]:
            return [_scaled(name, found[name], exponent_of(name)) for name in names]

        def again() -> list[jax.Array]:
            results = run_in_float32(x)
            return [results[name] for name in names]

        are_finite = jnp.stack([jnp.isfinite(found[name]).all() for name in names]).all()
        return dict(zip(names, lax.cond(scaling.fits & are_finite, widened, again), strict=True))

    return scaled_run
