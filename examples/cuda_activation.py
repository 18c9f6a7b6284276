"""A small network learns a wave through an activation written in CUDA, with no gradient rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from timing import ON_GPU, compare, normal

import jaxkern as jk

WIDTH, STEPS = 32, 300

# "Snake", of Ziyin, Hartwig and Ueda (2020). Each unit learns its own frequency.
snake = jk.elementwise(
    """
    template <class T> __device__ T snake(T x, T frequency) {
      T wave = sin(frequency * x);
      return x + wave * wave / frequency;
    }
    """,
    "snake",
)


def plain_snake(x: jax.Array, frequency: jax.Array) -> jax.Array:
    return x + jnp.sin(frequency * x) ** 2 / frequency


def train(activation: Callable[..., jax.Array]) -> jax.Array:
    """The loss at each step."""
    x = jnp.linspace(-3, 3, 128)[:, None]
    target = jnp.sin(3 * x) + 0.3 * x

    def loss_of(p: Any) -> jax.Array:
        hidden = activation(x * p["in"] + p["bias"], p["frequency"])
        return jnp.mean((jnp.sum(hidden * p["out"], 1, keepdims=True) - target) ** 2)

    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    params = {"in": normal(WIDTH), "bias": normal(WIDTH, seed=1), "out": jnp.zeros(WIDTH)}
    params["frequency"] = jnp.ones(WIDTH)
    return jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[1]


def main() -> tuple[jax.Array, jax.Array]:
    ours, plain = train(snake), train(plain_snake)
    for step in (0, STEPS // 3, STEPS - 1):
        print(f"step {step:3}  loss {ours[step]:.5f}  in plain JAX {plain[step]:.5f}")

    def pullback(f: Any, x: jax.Array, frequency: jax.Array, cotangent: jax.Array) -> Any:
        return jax.vjp(lambda x: f(x, frequency), x)[1](cotangent)

    rows = 2**16 if ON_GPU else 64
    args = normal(rows, 4096), jnp.linspace(0.5, 2, 4096), normal(rows, 4096, seed=1)
    compare(f"snake {rows}x4096", snake, [plain_snake], *args[:2])
    compare("its gradient", partial(pullback, snake), [partial(pullback, plain_snake)], *args)
    return ours, plain


if __name__ == "__main__":
    main()
