"""The kernels' HeadScales, which apply a traced scale and let float32 run as float16.

float16 has the 11 significant bits of TF32, which XLA's matmuls use by default, but little range.
So each key head's part of each float32 operand is divided by a power of two, and the kernels
multiply their float32 results back. If one head's rows differ by more than float16 can span,
blockwise JAX runs instead.

Arrays here have their own batch axes, and an exponent is `[batch..., key heads]`.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxkern._ops.powers_of_two import exponent_above, is_within, largest_of, log2_max, power_of_two
from jaxkern._primitive import Arrays, Problem

_TOP = 7  # The exponent of a scaled operand. Its rows may then be 2^20 times smaller.
_BOTTOM = -13  # Under this, a row would begin to lose bits.
_TOP_OF_WEIGHTS = 14  # The kernels round P dZ to float16.
_MAX_EXPONENT = 120  # Of any factor.
_ROWS = "query", "key", "value"


@dataclasses.dataclass(frozen=True)
class Scaling:
    """
    Attributes:
      arrays: the operands, with those of the GEMMs in 16 bits.
      table: `[batch..., key heads, 8]`, in the order of HeadScales.
      query_unit, weights: what the scaled query and the kernels' dZ must be multiplied by.
      fits: whether the scaled operands have kept their precision.
    """

    arrays: Arrays
    table: jax.Array
    query_unit: jax.Array
    weights: jax.Array
    fits: jax.Array


def is_needed(problem: Problem) -> bool:
    return problem.has("factor") or problem.dtype == jnp.float32


def _is_by_query(name: str) -> bool:
    return name.removeprefix("d_") in ("query", "out")


def _log2_by_row(name: str, x: jax.Array) -> jax.Array:
    """`[batch..., positions, key heads, query heads or 1]`."""
    return log2_max(x) if _is_by_query(name) else log2_max(x)[..., None]


def scaling_of(problem: Problem, arrays: Arrays) -> Scaling:
    zeros = jnp.zeros(arrays["key"].shape[-2], jnp.float32)
    scale, factor = problem.options["scale"], arrays.get("factor", jnp.float32(1))[..., None]
    d_factor = arrays.get("d_factor", jnp.float32(0))[..., None]
    exponents, fits = dict.fromkeys([*_ROWS, "d_out", "shift", "weights"], zeros), jnp.bool(True)
    if problem.dtype == jnp.float32:
        found, fits = _exponents(problem, arrays, scale * factor, scale * d_factor)
        exponents |= found
        arrays = {
            name: _narrowed(name, x, found[name]) if name in found else x
            for name, x in arrays.items()
        }

    e = exponents
    products = e["query"] + e["key"]
    # The scale's gradient is found from the query's, which therefore leaves the factor out.
    d_query_factor = 1 if problem.wants("d_factor") else factor
    columns = [
        (scale * factor, products),
        (scale * factor, products + e["shift"] - e["weights"]),
        (scale * d_factor, products - e["weights"]),
        (1, e["weights"]),
        (1, e["value"]),
        (scale * d_query_factor, e["weights"] + e["key"]),
        (scale * factor, e["weights"] + e["query"]),
        (1, e["d_out"]),
    ]
    used = {"fwd": [0, 4], "jvp": range(5), "vjp": [0, *range(3, 8)]}[problem.call.kind]
    checked = [
        *(columns[i][1] for i in used),
        e["weights"] + e["value"] * problem.has("d_value"),
        *e.values(),
    ]
    fits &= (largest_of(list(map(jnp.abs, checked))) <= _MAX_EXPONENT).all()
    table = jnp.stack(jnp.broadcast_arrays(*(x * power_of_two(n) for x, n in columns)), -1)
    return Scaling(arrays, table, power_of_two(e["query"]), power_of_two(e["weights"]), fits)


def _narrowed(name: str, x: jax.Array, exponent: jax.Array) -> jax.Array:
    unit = power_of_two(-exponent)[..., None, :, None]
    return (x * (unit[..., None] if _is_by_query(name) else unit)).astype(jnp.float16)


def _exponents(
    problem: Problem, arrays: Arrays, scale: jax.Array, d_scale: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Those of the GEMMs' operands, and for a derivative that of dZ, as "weights"."""
    rows = {
        name: _log2_by_row(name, x)
        for name, x in arrays.items()
        if name.removeprefix("d_") in _ROWS or name == "d_out"
    }
    sizes = {name: log2.max((-3, -1)) for name, log2 in rows.items()}
    e = {name: exponent_above(sizes[name]) - _TOP for name in _ROWS}
    checks = [is_within(rows[name], e[name][..., None, :, None] + _BOTTOM) for name in _ROWS]
    checks += [(size < jnp.inf).all() for size in sizes.values()]
    nothing = jnp.full_like(e["key"], -jnp.inf)

    if problem.call.kind == "vjp":
        top_of_products = _TOP + math.ceil(math.log2(problem.sizes["v"]))
        terms = [sizes.get("d_out", nothing) + top_of_products]
        if "d_logsumexp" in arrays:
            terms.append(log2_max(arrays["d_logsumexp"], (-2, -1)) - e["value"])
        e["d_out"] = exponent_above(largest_of(terms)) - _TOP_OF_WEIGHTS
        e["weights"] = e["value"] + e["d_out"]
        # The value's gradient comes from d_out alone, which d_logsumexp must not drown.
        checks.append(is_within(sizes.get("d_out", nothing), e["d_out"] + _BOTTOM / 2))
    elif problem.call.kind == "jvp":
        ratio = largest_of([sizes.get(f"d_{name}", nothing) - e[name] for name in ("query", "key")])
        e["shift"] = exponent_above(ratio) - _TOP
        products = e["query"] + e["key"] + _TOP + math.log2(problem.sizes["d"])
        terms = [
            products + ratio + 1 + jnp.log2(jnp.abs(scale)),
            products + _TOP + jnp.log2(jnp.abs(d_scale)),
            sizes.get("d_value", nothing) - e["value"],
            *(
                jnp.log2(jnp.abs(x).max()).astype(jnp.float32)
                for name, x in arrays.items()
                if name.startswith(("d_bias", "d_score"))
            ),
        ]
        e["weights"] = exponent_above(largest_of(terms)) - _TOP_OF_WEIGHTS
        e |= {f"d_{name}": e[name] + e["shift"] for name in ("query", "key")}
        e["d_value"] = e["value"] + e["weights"]
    return e, functools.reduce(jnp.logical_and, checks)
