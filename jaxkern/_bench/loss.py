"""Workloads for the losses."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.peers import jax_libraries, torch_libraries
from jaxkern._bench.workload import Workload, accumulator, bf16, f32, integers, normal, widened


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    z = widened(logits)
    return jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[:, None], -1)[:, 0]


def wide_logits(hidden: jax.Array, weight: jax.Array) -> jax.Array:
    # With this precision, the gradient's matmuls have 16-bit operands too.
    precision = "BF16_BF16_F32" if hidden.dtype == bf16 and jax.default_backend() != "cpu" else None
    return jnp.matmul(
        hidden, weight, precision=precision, preferred_element_type=accumulator(hidden.dtype)
    )


def _loss(rows: int, classes: int, dtype: DTypeLike) -> Workload:
    def arguments() -> tuple[jax.Array, ...]:
        return normal((rows, classes), dtype), integers((rows,), classes)

    return Workload(
        op="cross_entropy",
        mode="fwd",
        shape=(rows, classes),
        dtype=dtype,
        ours=jk.cross_entropy,
        plain=[cross_entropy],
        arguments=arguments,
        peers=torch_libraries.cross_entropy("none"),
    )


def _with_gradient(loss: Workload) -> Workload:
    # Liger saves a pass over the logits if it takes the mean itself.
    loss = dataclasses.replace(loss, peers=torch_libraries.cross_entropy("mean"))
    both = loss.derived(
        "value_and_grad", lambda f: jax.value_and_grad(lambda *a: f(*a).mean()), loss.arguments
    )
    second_read = loss.shape[0] * loss.shape[1] * jnp.dtype(loss.dtype).itemsize
    return dataclasses.replace(both, extra_bytes=second_read)


def _linear_loss(shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    tokens, width, vocabulary = shape

    def arguments() -> tuple[jax.Array, ...]:
        weight = 0.02 * normal((width, vocabulary), dtype)
        return normal((tokens, width), dtype), weight, integers((tokens,), vocabulary)

    def plain(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(hidden @ weight, labels).mean()

    value = Workload(
        op="linear_cross_entropy",
        mode="fwd",
        shape=shape,
        dtype=dtype,
        ours=partial(jk.linear_cross_entropy, reduction="mean"),
        plain=[plain],
        arguments=arguments,
        flops=6 * tokens * width * vocabulary,
        peers=[torch_libraries.LINEAR_CROSS_ENTROPY],
    )
    both = value.derived("value_and_grad", partial(jax.value_and_grad, argnums=(0, 1)), arguments)
    return dataclasses.replace(both, peers=[jax_libraries.LINEAR_LOSS_WITH_GRADIENTS, *both.peers])


def _tied_loss(op: str, shape: tuple[int, int, int], reduction: str = "none") -> Workload:
    """With gradients, on a weight that has the vocabulary first. Plain JAX rounds its logits."""
    tokens, width, vocabulary = shape

    def arguments() -> tuple[jax.Array, ...]:
        weight = 0.02 * normal((vocabulary, width), bf16)
        return normal((tokens, width), bf16), weight, integers((tokens,), vocabulary)

    def ours(*args: jax.Array) -> jax.Array:
        if op == "linear_log_probs":
            return -jk.linear_log_probs(*args, transposed=True).log_probs
        return jk.linear_cross_entropy(*args, reduction=reduction, transposed=True)

    def plain(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
        losses = cross_entropy(hidden @ weight.T, labels)
        return losses.mean() if reduction == "mean" else losses

    # The sum of squares needs each token's loss before any gradient.
    return Workload(
        op=op,
        mode=f"value_and_grad tied, {'mean' if reduction == 'mean' else 'each token'}",
        shape=shape,
        dtype=bf16,
        ours=jax.value_and_grad(lambda *args: jnp.mean(ours(*args) ** 2), (0, 1)),
        plain=[jax.value_and_grad(lambda *args: jnp.mean(plain(*args) ** 2), (0, 1))],
        arguments=arguments,
        flops=6 * tokens * width * vocabulary,
    )


def _post_training(op: str, shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    """Logits are float32 on both sides. A policy's loss has a bonus for entropy."""
    tokens, width, vocabulary = shape
    is_divergence = op == "linear_kl_divergence"

    def layer() -> tuple[jax.Array, jax.Array]:
        return normal((tokens, width), dtype), 0.05 * normal((width, vocabulary), dtype)

    def arguments() -> tuple[jax.Array, ...]:
        target = layer() if is_divergence else [integers((tokens,), vocabulary)]
        return *layer(), normal((tokens,), f32) ** 2, *target

    def ours(
        hidden: jax.Array, weight: jax.Array, factors: jax.Array, *target: jax.Array
    ) -> jax.Array:
        if is_divergence:
            return jnp.mean(factors * jk.linear_kl_divergence(hidden, weight, target[0], target[1]))
        result = jk.linear_log_probs(hidden, weight, target[0])
        return jnp.mean(factors * result.log_probs + 0.1 * result.entropy)

    def plain(
        hidden: jax.Array, weight: jax.Array, factors: jax.Array, *target: jax.Array
    ) -> jax.Array:
        logits = wide_logits(hidden, weight)
        if is_divergence:
            teacher = jax.nn.log_softmax(wide_logits(*target))
            return jnp.mean(
                factors * jnp.sum(jnp.exp(teacher) * (teacher - jax.nn.log_softmax(logits)), -1)
            )
        entropy = jax.nn.logsumexp(logits, -1) - jnp.sum(jax.nn.softmax(logits) * logits, -1)
        return jnp.mean(0.1 * entropy - factors * cross_entropy(logits, target[0]))

    return Workload(
        op=op,
        mode="value_and_grad",
        shape=shape,
        dtype=dtype,
        ours=jax.value_and_grad(ours, (0, 1)),
        plain=[jax.value_and_grad(plain, (0, 1))],
        arguments=arguments,
        flops=2 * (3 + is_divergence) * tokens * width * vocabulary,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        losses = [
            (16384, 50257, bf16),
            (8192, 128256, bf16),
            (64, 128256, bf16),
            (8192, 32000, f32),
        ]
        linear_losses = [(16384, 576, 49152), (8192, 2304, 256000), (32768, 2560, 128256)]
    else:
        losses = [(256, 50257, f32), (256, 50257, bf16)]
        linear_losses = [(2048, 128, 16384)]
    for loss in losses:
        value = _loss(*loss)
        yield from (value, _with_gradient(value))
    yield _loss(*losses[0]).jvp()
    for shape in linear_losses:
        yield _linear_loss(shape, bf16 if on_gpu else f32)
    if on_gpu:
        yield _tied_loss("linear_cross_entropy", (8192, 768, 50257), "mean")
        yield _tied_loss("linear_cross_entropy", (2048, 1152, 262144))
        yield _tied_loss("linear_log_probs", (4096, 2048, 151936))
    for op in "linear_log_probs", "linear_kl_divergence":
        yield (
            _post_training(op, (8192, 1024, 151936), bf16)
            if on_gpu
            else _post_training(op, linear_losses[0], f32)
        )
