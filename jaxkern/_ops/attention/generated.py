"""The mask function and the score function of a call, as C++ for ffi/ops/attention/pairs.cuh."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _jaxpr, _native
from jaxkern._fuse import scalar
from jaxkern._jit.instances import Code
from jaxkern._ops.attention.functions import PairFunction, modified
from jaxkern._ops.attention.problem import is_modified
from jaxkern._primitive import Problem, Rejection, Sizes, unsupported, with_standard_promotion

Type = jax.ShapeDtypeStruct

_MAX_INPUTS = _native.CONSTANTS["attention_max_captured"]
_INDICES = (Type((), np.int32),) * 3  # The head, the query and the key.
_FLOAT = Type((), np.float32)


def check(problem: Problem) -> Rejection | None:
    makers = {"mask_mod": mask_function, "score_mod": score_function}
    for name, make in makers.items():
        if not (function := problem.options[name]):
            continue
        if len(function.roles) > _MAX_INPUTS:
            return unsupported(f"{name} reads over {_MAX_INPUTS} arrays")
        try:
            make(problem, problem.sizes)
        except scalar.Untranslatable as reason:
            return unsupported(f"{name} cannot be compiled: {reason}")
    return None


def mask_function(problem: Problem, sizes: Sizes) -> Mapping[str, Code]:
    """The setting for a template, if the call has one. `sizes` are those on this device."""
    if not (function := problem.options["mask_mod"]):
        return {}
    return {"mask_function": _mask_code(function, _input_types(problem, sizes, function))}


def score_function(problem: Problem, sizes: Sizes, with_reads: bool = True) -> Mapping[str, Code]:
    """Likewise. Without `with_reads`, it has no derivative in the arrays that it reads."""
    if not is_modified(problem):
        return {}
    function = problem.options["score_mod"]
    names = function.names if function and with_reads else ()
    code = _score_code(
        function,
        _input_types(problem, sizes, function) if function else (),
        tuple(i for i, x in enumerate(names) if problem.has(f"d_{x}") or problem.wants(f"d_{x}")),
        problem.options["softcap"],
        problem.has("bias"),
        problem.call.kind != "fwd",
    )
    return {"score_function": code}


def needs_slopes(problem: Problem, sizes: Sizes, with_reads: bool) -> bool:
    """Whether a gradient needs more of the score function than its value and a constant slope."""
    if not is_modified(problem):
        return False
    function = problem.options["score_mod"]
    if problem.options["softcap"] or not function:
        return bool(problem.options["softcap"])
    has_reads = with_reads and any(problem.wants(f"d_{name}") for name in function.names)
    return has_reads or _slope_varies(function, _input_types(problem, sizes, function))


@functools.lru_cache(maxsize=64)
@with_standard_promotion
def _slope_varies(function: PairFunction, types: Sequence[Type]) -> bool:
    def slope(inputs: list[jax.Array], x: jax.Array, *indices: jax.Array) -> jax.Array:
        return jax.jvp(functools.partial(function, inputs, *indices), (x,), (jnp.float32(1),))[1]

    closed = jax.make_jaxpr(slope)(list(types), _FLOAT, *_INDICES)
    return any(_jaxpr.inputs_used_by(_jaxpr.open_jaxpr(closed), 0))


def _input_types(problem: Problem, sizes: Sizes, function: PairFunction) -> tuple[Type, ...]:
    pairs = zip(problem.call.inputs, problem.avals, strict=False)
    types = {slot.name: Type(slot.core_shape(sizes), x.dtype) for slot, x in pairs}
    return tuple(types[name] for name in function.names)


@functools.lru_cache(maxsize=64)
@with_standard_promotion
def _mask_code(function: PairFunction, types: Sequence[Type]) -> Code:
    def mask(inputs: list[jax.Array], _: object, *indices: jax.Array) -> list[jax.Array]:
        return [function(inputs, *indices)]

    return Code(scalar.translate("MaskFunction", mask, types, (), _INDICES))


@functools.lru_cache(maxsize=64)
@with_standard_promotion
def _score_code(
    function: PairFunction | None,
    types: Sequence[Type],
    differentiated: Sequence[int],
    softcap: float,
    has_bias: bool,
    has_slopes: bool,
) -> Code:
    """It gives the score, its slopes in the product and the bias, and the reads' tangent."""

    def score_and_slopes(
        inputs: list[jax.Array], tangents: list[jax.Array], *scalars: jax.Array
    ) -> list[jax.Array]:
        *indices, x, bias = scalars

        def score(x: jax.Array, bias: jax.Array, varied: Mapping[int, jax.Array]) -> jax.Array:
            arrays = [varied.get(i, array) for i, array in enumerate(inputs)]
            score_mod = functools.partial(function, arrays, *indices) if function else None
            return modified(x, softcap, bias if has_bias else None, score_mod)

        if not has_slopes:
            return [score(x, bias, {}), *[jnp.float32(0)] * 3]
        one = jnp.float32(1)
        point = {i: inputs[i] for i in differentiated}
        direction = {i: t.astype(inputs[i].dtype) for i, t in zip(point, tangents, strict=True)}
        return [
            *jax.jvp(lambda x: score(x, bias, {}), (x,), (one,)),
            jax.jvp(lambda bias: score(x, bias, {}), (bias,), (one,))[1],
            jax.jvp(lambda varied: score(x, bias, varied), (point,), (direction,))[1],
        ]

    scalars = *_INDICES, _FLOAT, _FLOAT
    return Code(scalar.translate("ScoreFunction", score_and_slopes, types, differentiated, scalars))
