"""Log-probabilities and KL divergence of a linear layer's logits, which stay in float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.loss import chunked_logits, chunked_vocabulary, common
from jaxkern._ops.loss.row_statistics import Scaling, weighted
from jaxkern._primitive import (
    Implementation,
    Op,
    Signature,
    accum_dtype,
    apply,
    arguments,
    compat,
    every_pass,
    flattened,
    with_standard_promotion,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogProbs:
    """The result of `linear_log_probs`. Each array has one entry for each token.

    Attributes:
      log_probs: that of the token's label.
      entropy: of the whole distribution.
      logsumexp: of the logits, after the cap and the temperature.
      argmax: the first of the likeliest classes, as int32.
    """

    log_probs: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array
    argmax: jax.Array


@with_standard_promotion
def linear_log_probs(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
) -> LogProbs:
    """Statistics of `softmax((hidden @ weight + bias) / temperature)`, holding few of the logits.

    The logits are never rounded to 16 bits. The matmuls promote as `@` does, and follow JAX's
    matmul precision.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      labels: `[...]` integers. One that is out of range gives a NaN log-probability.
      bias: `[vocabulary]` floats. `-inf` rules a class out.
      temperature: a positive number.
      softcap: `c` replaces the logits with `c * tanh(logits / c)`, before the temperature.
      ignore_index: a token with this label gives zeros, whatever its hidden state.

    Returns:
      `log_probs`, `entropy` and `logsumexp`, which are float32 or wider and differentiable, and
      `argmax`.

    >>> r = jk.linear_log_probs(jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 3.0]])), jnp.array([0]))
    >>> round(jnp.exp(r.log_probs).item(), 2), r.argmax.item()
    (0.25, 1)
    """
    op = "linear_log_probs"
    hidden, weight = common.checked_layer(op, hidden, weight)
    labels = common.checked_labels(op, labels, hidden.shape[:-1], ignore_index)
    bias = arguments.optional_floats(op, "bias", bias, weight.shape[1:])
    cap = 0.0 if softcap is None else arguments.number(op, "softcap", softcap, allow_zero=False)
    temperature = arguments.number(op, "temperature", temperature, allow_zero=False)
    return _log_probs(hidden, weight, labels, bias, temperature, cap, compat.matmul_precision())


@with_standard_promotion
def linear_kl_divergence(
    hidden: ArrayLike,
    weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
) -> jax.Array:
    """KL(teacher ‖ student) for each token. A model is `softmax(hidden @ weight / temperature)`.

    It holds few of the logits, and never rounds them to 16 bits. There is no factor of
    `temperature ** 2`, and the teacher gets no gradient.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      teacher_hidden: `[..., g]` floats.
      teacher_weight: `[g, vocabulary]` floats.
      temperature: a positive number.
      reverse: whether it is KL(student ‖ teacher).

    Returns:
      `[...]`, in float32 or wider.

    >>> x, teacher = jnp.ones((1, 1)), jnp.array([[0.0, -50.0]])
    >>> round(jnp.exp(jk.linear_kl_divergence(x, jnp.zeros((1, 2)), x, teacher)).item(), 2)
    2.0
    """
    op = "linear_kl_divergence"
    hidden, weight = common.checked_layer(op, hidden, weight)
    teacher = common.checked_layer(op, teacher_hidden, teacher_weight, "teacher_")
    width = teacher[0].shape[-1]
    arguments.with_shape(op, "teacher_hidden", teacher[0], (*hidden.shape[:-1], width))
    arguments.with_shape(op, "teacher_weight", teacher[1], (width, weight.shape[1]))
    temperature = arguments.number(op, "temperature", temperature, allow_zero=False)
    reverse = arguments.flag(op, "reverse", reverse)
    return _divergence(hidden, weight, *teacher, temperature, reverse, compat.matmul_precision())


def _promoted(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    return hidden.astype(jnp.promote_types(hidden.dtype, weight.dtype))


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _log_probs(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    temperature: float,
    softcap: float,
    precision: str,
) -> LogProbs:
    is_ignored = labels == common.IGNORED
    hidden = jnp.where(is_ignored[..., None], 0, _promoted(hidden, weight))
    inputs = {"hidden": hidden, "weight": weight, "labels": labels, "bias": bias}
    log_probs, *others = apply(
        _log_probs_op(labels.ndim),
        inputs,
        temperature=temperature,
        softcap=softcap,
        precision=precision,
    )
    # Multiplying by NaN, unlike selecting it, makes the derivatives NaN too.
    log_probs *= jnp.where(common.is_invalid(labels, weight.shape[1]), jnp.nan, 1.0)
    return LogProbs(*(jnp.where(is_ignored, 0, x) for x in (log_probs, *others)))


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _divergence(
    hidden: jax.Array,
    weight: jax.Array,
    teacher_hidden: jax.Array,
    teacher_weight: jax.Array,
    temperature: float,
    reverse: bool,
    precision: str,
) -> jax.Array:
    inputs = {
        "hidden": _promoted(hidden, weight),
        "weight": weight,
        "teacher_hidden": lax.stop_gradient(_promoted(teacher_hidden, teacher_weight)),
        "teacher_weight": lax.stop_gradient(teacher_weight),
    }
    op = _divergence_op(hidden.ndim - 1)
    return apply(op, inputs, temperature=temperature, reverse=reverse, precision=precision)[0]


def _logits(hidden: jax.Array, weight: jax.Array, precision: str) -> jax.Array:
    return common.wide_matmul(hidden, weight.astype(hidden.dtype), precision)


def _log_probs_definition(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None = None,
    *,
    temperature: float,
    softcap: float,
    precision: str,
) -> list[jax.Array]:
    def of_tokens(hidden: jax.Array, labels: jax.Array) -> list[jax.Array]:
        logits = _logits(hidden, weight, precision)
        z = Scaling(temperature, softcap)(
            logits if bias is None else logits + bias.astype(logits.dtype)
        )
        log_p = jax.nn.log_softmax(z)
        is_label = jnp.arange(z.shape[-1], dtype=jnp.int32) == labels[..., None]
        entropy = -weighted(jnp.exp(log_p), log_p).sum(-1)
        argmax = lax.argmax(z, z.ndim - 1, jnp.int32)
        return [jnp.where(is_label, log_p, 0).sum(-1), entropy, jax.nn.logsumexp(z, -1), argmax]

    return chunked_logits.map_token_chunks(of_tokens, weight, hidden, labels)


def _divergence_definition(
    hidden: jax.Array,
    weight: jax.Array,
    teacher_hidden: jax.Array,
    teacher_weight: jax.Array,
    *,
    temperature: float,
    reverse: bool,
    precision: str,
) -> list[jax.Array]:
    def of_tokens(hidden: jax.Array, teacher_hidden: jax.Array) -> list[jax.Array]:
        student, teacher = (
            jax.nn.log_softmax(
                _logits(x, w, precision).astype(accum_dtype(hidden.dtype)) / temperature
            )
            for x, w in [(hidden, weight), (teacher_hidden, teacher_weight)]
        )
        own, other = (student, teacher) if reverse else (teacher, student)
        return [weighted(jnp.exp(own), own - other).sum(-1)]

    return chunked_logits.map_token_chunks(of_tokens, weight, hidden, teacher_hidden)


_BY_CHUNKS = every_pass(
    Implementation(flattened(chunked_vocabulary.run), name="chunks of the vocabulary")
)


def _signature(text: str, token_axes: int, results: list[str], parameters: list[str]) -> Signature:
    """One item has all of the tokens, so that the weight's gradient is a matmul over them."""
    axes = [f"t{i}" for i in range(token_axes)]
    return Signature(
        text.format(t=", ".join(axes)),
        residuals=f"statistics({', '.join(axes)}, 5):accum",
        parameters=parameters,
        splittable=[*axes, "v"],
        # Every shard of the vocabulary ends with the same values.
        reductions=dict.fromkeys([*results, "statistics"], "max"),
    )


@functools.cache
def _log_probs_op(token_axes: int) -> Op:
    text = (
        "hidden({t}, h), weight(h, v), labels({t}):int32, bias(v)"
        " -> log_probs({t}):accum, entropy({t}):accum, logsumexp({t}):accum, argmax({t}):int32"
    )
    results = [field.name for field in dataclasses.fields(LogProbs)]
    signature = _signature(text, token_axes, results, ["weight", "bias"])
    return Op("linear_log_probs", signature, _log_probs_definition, _BY_CHUNKS)


@functools.cache
def _divergence_op(token_axes: int) -> Op:
    text = (
        "hidden({t}, h), weight(h, v), teacher_hidden({t}, g), teacher_weight(g, v)"
        " -> divergence({t}):accum"
    )
    signature = _signature(text, token_axes, ["divergence"], ["weight", "teacher_weight"])
    return Op("linear_kl_divergence", signature, _divergence_definition, _BY_CHUNKS)
