"""Random calls of the losses."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._bench.loss import cross_entropy, wide_logits
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import f16, integers, normal, widened

VOCABULARIES = 1000, 32000, 49152, 50257, 128256, 151936, 262144
_LOSS_SCALE = 256  # Without one, the gradient of a mean over many tokens underflows float16.


def _capped(logits: jax.Array, softcap: float | None) -> jax.Array:
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def _plain_loss(
    logits: jax.Array,
    labels: jax.Array,
    reduction: str = "none",
    label_smoothing: float = 0,
    z_loss: float = 0,
    softcap: float | None = None,
) -> jax.Array:
    z = _capped(widened(logits), softcap)
    loss = cross_entropy(z, labels)
    if label_smoothing:
        loss += label_smoothing * (jax.nn.logsumexp(z, -1) - z.mean(-1) - loss)
    if z_loss:
        loss += z_loss * jax.nn.logsumexp(z, -1) ** 2
    return loss.mean() if reduction == "mean" else loss


def _options(draw: Draw) -> dict[str, Any]:
    options = draw.some(label_smoothing=0.1, z_loss=1e-4, softcap=30)
    return options | ({"reduction": "mean"} if draw.chance(0.5) else {})


def _cross_entropy(draw: Draw) -> Call:
    classes, dtype = draw.width(10, 100, *VOCABULARIES), draw.dtype()
    shape = draw.count(min(2**20, draw.elements / classes)), classes

    def arrays() -> tuple[jax.Array, ...]:
        return normal(shape, dtype), integers(shape[:1], classes)

    return Call("cross_entropy", shape, dtype, arrays, [_plain_loss], options=_options(draw))


def _head(draw: Draw) -> tuple[tuple[int, int, int], DTypeLike]:
    """Tokens, their width and the vocabulary, and a dtype."""
    width = draw.width(256, 576, 768, 1024, 2048, 4096)
    vocabulary = draw.width(*VOCABULARIES, most=2 * draw.elements / width)
    most = min(4 * draw.elements, draw.multiplications / width) / vocabulary
    return (draw.count(most), width, vocabulary), draw.dtype()


def _layer(shape: tuple[int, int, int], dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    return normal(shape[:2], dtype), normal(shape[1:], dtype) * shape[1] ** -0.5


def _with_labels(shape: tuple[int, int, int], dtype: DTypeLike) -> tuple[jax.Array, ...]:
    return *_layer(shape, dtype), integers(shape[:1], shape[2])


def _linear_cross_entropy(draw: Draw) -> Call:
    shape, dtype = _head(draw)

    def plain(
        hidden: jax.Array, weight: jax.Array, labels: jax.Array, bias: Any = 0, **options: Any
    ) -> jax.Array:
        return _plain_loss(hidden @ weight + bias, labels, **options)

    call = Call(
        op="linear_cross_entropy",
        shape=shape,
        dtype=dtype,
        arrays=partial(_with_labels, shape, dtype),
        plain=[plain],
        optional=draw.some(bias=partial(normal, shape[2:], dtype)),
        options=_options(draw),
        result=lambda loss: loss * (_LOSS_SCALE if dtype == f16 else 1),
        flops=2 * shape[0] * shape[1] * shape[2],
    )
    return call.transposed(1) if draw.chance(0.4) else call


def _linear_log_probs(draw: Draw) -> Call:
    shape, dtype = _head(draw)

    def plain(
        hidden: jax.Array,
        weight: jax.Array,
        labels: jax.Array,
        temperature: float = 1,
        softcap: float | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        z = _capped(wide_logits(hidden, weight), softcap) / temperature
        entropy = jax.nn.logsumexp(z, -1) - jnp.sum(jax.nn.softmax(z) * z, -1)
        return -cross_entropy(z, labels), entropy

    uses_entropy = draw.chance(0.5)
    call = Call(
        op="linear_log_probs",
        shape=shape,
        dtype=dtype,
        arrays=partial(_with_labels, shape, dtype),
        plain=[plain],
        options=draw.some(temperature=0.7, softcap=30),
        result=lambda results: jax.tree.leaves(results)[: 2 if uses_entropy else 1],
        flops=2 * shape[0] * shape[1] * shape[2],
    )
    return call.transposed(1) if draw.chance(0.4) else call


def _linear_kl_divergence(draw: Draw) -> Call:
    shape, dtype = _head(draw)

    def plain(*layers: jax.Array, temperature: float = 1, reverse: bool = False) -> jax.Array:
        student = jax.nn.log_softmax(wide_logits(*layers[:2]) / temperature)
        teacher = jax.nn.log_softmax(jax.lax.stop_gradient(wide_logits(*layers[2:])) / temperature)
        p, q = (student, teacher) if reverse else (teacher, student)
        return jnp.sum(jnp.exp(p) * (p - q), -1)

    call = Call(
        op="linear_kl_divergence",
        shape=shape,
        dtype=dtype,
        arrays=lambda: (*_layer(shape, dtype), *_layer(shape, dtype)),
        plain=[plain],
        options=draw.some(temperature=2.0, reverse=True),
        flops=4 * shape[0] * shape[1] * shape[2],
    )
    return call.transposed(1, 3) if draw.chance(0.4) else call


DRAWS = [_cross_entropy, _linear_cross_entropy, _linear_log_probs, _linear_kl_divergence]
