"""A gated activation whose two arguments are in one array.

XLA computes the value at the memory's limit. For the gradient it takes each half of the result
apart, and so reads and computes everything twice. The experts' kernel does that once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops import templates
from jaxkern._ops.experts import plan
from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.grouped_gemm import PACK_SIZE
from jaxkern._primitive import (
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Signature,
    Split,
    aligned,
    apply,
    reference,
    unsupported,
)

_TARGET = "jaxkern_moe_activation_gradient"


def gated(hidden: jax.Array, activation: Activation) -> jax.Array:
    """`[..., width]` from `[..., 2, width]`, for an activation that closes over no array."""
    return apply(_op(activation), {"hidden": hidden})[0]


def _check(problem: Problem) -> Rejection | None:
    if problem.dtype.itemsize > 4 or problem.sizes["f"] % PACK_SIZE:
        return unsupported(f"it is float64, or its width is not a multiple of {PACK_SIZE}")
    return templates.check_target(problem, _TARGET)


def _gradient(
    activation: Activation, problem: Problem, split: Split, hidden: jax.Array, d_y: jax.Array
) -> list[jax.Array]:
    """Each row is a token that has one expert, with a gate of 1."""
    if d_y.shape[-1] % PACK_SIZE:  # Devices have divided the width.
        return reference.per_item(problem.call, hidden, d_y)
    shape = problem.call.batch_shape([hidden, d_y]) + hidden.shape[-2:]
    hidden = jnp.broadcast_to(hidden, shape).reshape(1, 1, -1, 2 * shape[-1])
    u = jnp.broadcast_to(d_y, shape[:-2] + shape[-1:]).reshape(1, 1, -1, shape[-1])
    order = jnp.arange(u.shape[2], dtype=jnp.int32)[None, None]
    ids, gates = (jnp.full((*order.shape, 1), x) for x in (np.int32(0), np.float32(1)))
    results = {"d_gates": gates, "tokens": order, "d_hidden": hidden}
    found = templates.call_templates(
        problem,
        _TARGET,
        functools.partial(plan.activation_gradient, u.dtype, activation),
        {"u": aligned(u), "hidden": aligned(hidden), "order": order, "ids": ids, "gates": gates},
        {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in results.items()},
        {"experts": 1, "is_gated": True},
    )
    return [aligned(found["d_hidden"]).reshape(shape)]


@functools.lru_cache(maxsize=256)
def _op(activation: Activation) -> Op:
    def definition(hidden: jax.Array) -> jax.Array:
        return activation([hidden[0], hidden[1]]).astype(hidden.dtype)

    in_jax = Rule(reference.run_as_rule, name="XLA")
    kernel = Implementation(functools.partial(_gradient, activation), _check, "the experts' kernel")
    return Op(
        name="activation",
        signature=Signature("hidden(2 f) -> y(f)", splittable=["f"]),
        definition=definition,
        implementations={"fwd": [in_jax], "jvp": [in_jax], "vjp": [kernel, in_jax]},
        has_templates=True,
        digest=repr(activation),
    )
