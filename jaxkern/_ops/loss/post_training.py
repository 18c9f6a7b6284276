"""Log-probabilities and KL divergence of a linear layer's logits, which stay in float32."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.loss import chunked_logits, chunked_vocabulary, common
from jaxkern._ops.loss.logits import scaled, weighted
from jaxkern._ops.loss.quantized_heads import apply_loss, widened_if_faster
from jaxkern._ops.quantized.quantized import Quantized
from jaxkern._primitive import (
    Op,
    Signature,
    accum_dtype,
    arguments,
    compat,
    with_standard_promotion,
)
from jaxkern._primitive.op import Implementations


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
    weight: ArrayLike | Quantized,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    transposed: bool = False,
) -> LogProbs:
    """Statistics of `softmax((hidden @ weight + bias) / temperature)`, holding few of the logits.

    The logits are never rounded to 16 bits. The matmuls promote as `@` does, and follow JAX's
    matmul precision.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      labels: `[...]` integers. One that is out of range gives a NaN log-probability.
      bias: `[vocabulary]` floats. `-inf` rules a class out.
      temperature: a positive scalar, which may be traced.
      softcap: `c` replaces the logits with `c * tanh(logits / c)`, before the temperature.
      ignore_index: a token with this label gives zeros, whatever its hidden state.
      transposed: whether the weight is `[vocabulary, h]`, as a tied embedding is.

    Returns:
      `log_probs`, `entropy` and `logsumexp`, which are float32 or wider and differentiable, and
      `argmax`.

    >>> r = jk.linear_log_probs(jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 3.0]])), jnp.array([0]))
    >>> round(jnp.exp(r.log_probs).item(), 2), r.argmax.item()
    (0.25, 1)
    """
    op = "linear_log_probs"
    hidden, weight, classes = common.checked_layer(op, hidden, weight, transposed)
    labels = common.checked_labels(op, labels, hidden.shape[:-1], ignore_index)
    bias = arguments.optional_floats(op, "bias", bias, (classes,))
    transposed, [(hidden, weight)] = widened_if_faster(op, transposed, (hidden, weight))
    options = _options(op, transposed, softcap=softcap)
    return _log_probs(hidden, weight, labels, bias, _temperature(op, temperature), options)


@with_standard_promotion
def linear_kl_divergence(
    hidden: ArrayLike,
    weight: ArrayLike | Quantized,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike | Quantized,
    *,
    temperature: ArrayLike = 1.0,
    reverse: bool = False,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    where: ArrayLike | None = None,
    transposed: bool = False,
) -> jax.Array:
    """KL(teacher ‖ student) for each token. A model is `softmax(hidden @ weight / temperature)`.

    It holds few of the logits, and never rounds them to 16 bits. There is no factor of
    `temperature ** 2`, and the teacher gets no gradient.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      teacher_hidden: `[..., g]` floats.
      teacher_weight: `[g, vocabulary]` floats.
      temperature: a positive scalar, which may be traced.
      reverse: whether it is KL(student ‖ teacher).
      softcap: as for `linear_log_probs`, for the student's logits.
      teacher_softcap: the same for the teacher's.
      where: bools that broadcast to `[...]`. A token that is False gives 0, whatever its states.
      transposed: whether both weights have the vocabulary first, as tied embeddings do.

    Returns:
      `[...]`, in float32 or wider.

    >>> x, teacher = jnp.ones((1, 1)), jnp.array([[0.0, -50.0]])
    >>> round(jnp.exp(jk.linear_kl_divergence(x, jnp.zeros((1, 2)), x, teacher)).item(), 2)
    2.0
    """
    op = "linear_kl_divergence"
    hidden, weight, classes = common.checked_layer(op, hidden, weight, transposed)
    *teacher, _ = common.checked_layer(op, teacher_hidden, teacher_weight, transposed, "teacher_")
    tokens, width = hidden.shape[:-1], teacher[0].shape[-1]
    arguments.with_shape(op, "teacher_hidden", teacher[0], (*tokens, width))
    shape = (classes, width) if transposed else (width, classes)
    arguments.with_shape(op, "teacher_weight", teacher[1], shape)
    if where is not None:
        where = arguments.broadcastable(op, "where", arguments.bools(op, "where", where), tokens)
    layers = (hidden, weight), (teacher[0], teacher[1])
    transposed, [(hidden, weight), teacher] = widened_if_faster(op, transposed, *layers)
    options = _options(op, transposed, softcap=softcap, teacher_softcap=teacher_softcap)
    options += (("reverse", arguments.flag(op, "reverse", reverse)),)
    return _divergence(hidden, weight, *teacher, where, _temperature(op, temperature), options)


_Options = tuple[tuple[str, Any], ...]


def _options(op: str, transposed: bool, **caps: float | None) -> _Options:
    """A cap of 0 is none."""
    checked = [
        (name, 0.0 if cap is None else arguments.number(op, name, cap, allow_zero=False))
        for name, cap in caps.items()
    ]
    return *checked, ("transposed", bool(transposed)), ("precision", compat.matmul_precision())


def _temperature(op: str, value: ArrayLike) -> jax.Array | float | None:
    """None stands for 1."""
    if isinstance(value, jax.Array) and not compat.is_concrete(value):
        value = arguments.floats(op, "temperature", value, also=["integers"])
        return arguments.with_shape(op, "temperature", value, ())
    number = arguments.number(op, "temperature", value, allow_zero=False)
    return None if number == 1 else number


def _layer(
    hidden: jax.Array, weight: jax.Array, is_used: jax.Array | None, temperature: jax.Array | None
) -> dict[str, jax.Array]:
    """The op's inputs. A traced temperature that is not positive gives NaN."""
    hidden = hidden.astype(jnp.promote_types(hidden.dtype, weight.dtype))
    if is_used is not None:
        hidden = jnp.where(is_used[..., None], hidden, 0)
    if temperature is None:
        return {"hidden": hidden, "weight": weight}
    temperature = temperature.astype(accum_dtype(hidden.dtype))
    inverse = jnp.where(temperature > 0, 1 / temperature, jnp.nan)
    return {"hidden": hidden, "weight": weight, "inverse_temperature": inverse}


@functools.partial(jax.jit, static_argnums=5, inline=True)
def _log_probs(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    temperature: jax.Array | None,
    options: _Options,
) -> LogProbs:
    is_used, transposed = labels != common.IGNORED, dict(options)["transposed"]
    inputs = {**_layer(hidden, weight, is_used, temperature), "labels": labels, "bias": bias}
    log_probs, *others = apply_loss(_log_probs_op(labels.ndim, transposed), inputs, **dict(options))
    # Multiplying by NaN, unlike selecting it, makes the derivatives NaN too.
    log_probs *= jnp.where(common.is_invalid(labels, weight.shape[not transposed]), jnp.nan, 1.0)
    return LogProbs(*(jnp.where(is_used, x, 0) for x in (log_probs, *others)))


@functools.partial(jax.jit, static_argnums=6, inline=True)
def _divergence(
    hidden: jax.Array,
    weight: jax.Array,
    teacher_hidden: jax.Array,
    teacher_weight: jax.Array,
    where: jax.Array | None,
    temperature: jax.Array | None,
    options: _Options,
) -> jax.Array:
    teacher = lax.stop_gradient(_layer(teacher_hidden, teacher_weight, where, None))
    inputs = _layer(hidden, weight, where, temperature)
    inputs |= {f"teacher_{name}": x for name, x in teacher.items()}
    op = _divergence_op(hidden.ndim - 1, dict(options)["transposed"])
    (divergence,) = apply_loss(op, inputs, **dict(options))
    return divergence if where is None else jnp.where(where, divergence, 0)


def _log_probs_definition(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None = None,
    inverse_temperature: jax.Array | None = None,
    *,
    softcap: float,
    transposed: bool,
    precision: str,
) -> list[jax.Array]:
    weight = common.as_matrix(weight, transposed)

    def of_tokens(hidden: jax.Array, labels: jax.Array) -> list[jax.Array]:
        logits = chunked_logits.logits_of(
            "linear_log_probs", hidden, weight, bias, precision, is_wide=True
        )
        z = scaled(logits, softcap, inverse_temperature)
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
    inverse_temperature: jax.Array | None = None,
    *,
    softcap: float,
    teacher_softcap: float,
    reverse: bool,
    transposed: bool,
    precision: str,
) -> list[jax.Array]:
    def log_probabilities(x: jax.Array, w: jax.Array, cap: float) -> jax.Array:
        matrix = common.as_matrix(w, transposed)
        logits = chunked_logits.logits_of("linear_kl_divergence", x, matrix, None, precision, True)
        logits = logits.astype(accum_dtype(hidden.dtype))
        return jax.nn.log_softmax(scaled(logits, cap, inverse_temperature))

    def of_tokens(hidden: jax.Array, teacher_hidden: jax.Array) -> list[jax.Array]:
        student = log_probabilities(hidden, weight, softcap)
        teacher = log_probabilities(teacher_hidden, teacher_weight, teacher_softcap)
        own, other = (student, teacher) if reverse else (teacher, student)
        return [weighted(jnp.exp(own), own - other).sum(-1)]

    matrix = common.as_matrix(weight, transposed)
    return chunked_logits.map_token_chunks(of_tokens, matrix, hidden, teacher_hidden)


def _op(
    name: str, text: str, token_axes: int, statistics: int, definition: Callable[..., Any]
) -> Op:
    """One item has all of the tokens, so that the weight's gradient is a matmul over them."""
    axes = [f"t{i}" for i in range(token_axes)]
    results = [*(field.name for field in dataclasses.fields(LogProbs)), "divergence", "statistics"]
    signature = Signature(
        text.replace("(t", "(" + " ".join(axes)),
        residuals=f"statistics({' '.join(axes)} {statistics}):accum",
        parameters=["weight", "bias", "teacher_weight", "inverse_temperature"],
        splittable=[*axes, "v"],
        # Every shard of the vocabulary ends with the same values.
        reductions=dict.fromkeys(results, "max"),
    )
    both = [chunked_vocabulary.BY_KERNEL, chunked_vocabulary.BY_XLA]
    passes: Implementations = {"fwd": both, "jvp": both[1:], "vjp": both}
    return Op(name, signature, definition, passes, has_templates=True)


@functools.cache
def _log_probs_op(token_axes: int, transposed: bool) -> Op:
    text = (
        f"hidden(t h), weight({'v h' if transposed else 'h v'}), labels(t):int32, bias(v),"
        " inverse_temperature():accum"
        " -> log_probs(t):accum, entropy(t):accum, logsumexp(t):accum, argmax(t):int32"
    )
    return _op("linear_log_probs", text, token_axes, 3, _log_probs_definition)


@functools.cache
def _divergence_op(token_axes: int, transposed: bool) -> Op:
    own, teachers = ("v h", "v g") if transposed else ("h v", "g v")
    text = (
        f"hidden(t h), weight({own}), teacher_hidden(t g), teacher_weight({teachers}),"
        " inverse_temperature():accum -> divergence(t):accum"
    )
    return _op("linear_kl_divergence", text, token_axes, 5, _divergence_definition)
