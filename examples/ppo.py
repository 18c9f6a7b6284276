"""Trains a policy to swing a pendulum up by PPO, with each rollout in one kernel.

It trains twice from one seed, with `jk.fuse` and without, and plots the return against time.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import files
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from timing import ON_GPU

import jaxkern as jk

STEPS, SECONDS_PER_STEP, MAX_TORQUE, MAX_SPEED = 128, 0.05, 2.0, 8.0
HIDDEN, NOISE = 32, 0.5  # The standard deviation of an action.
DISCOUNT, TRACE_DECAY, CLIP, MINIBATCHES = 0.95, 0.9, 0.2, 8
REWARD_SCALE = 0.1
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-2))

Network = list[tuple[jax.Array, jax.Array]]
Params = dict[str, Network]


class Episode(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    advantages: jax.Array
    targets: jax.Array


def new_network(key: jax.Array) -> Network:
    shapes = itertools.pairwise([3, HIDDEN, HIDDEN, 1])
    return [
        (gain * jax.random.normal(own, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for own, shape, gain in zip(jax.random.split(key, 3), shapes, (1, 1, 0.01), strict=True)
    ]


def predict(network: Network, x: jax.Array) -> jax.Array:
    for weight, bias in network[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return (x @ network[-1][0] + network[-1][1])[..., 0]


def observe(angle: jax.Array, speed: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), speed / 4])


def swing(state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
    """The next state, and the reward. The angle is 0 at the top."""
    angle, speed = state
    torque = MAX_TORQUE * jnp.clip(action, -1, 1)
    cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    speed += SECONDS_PER_STEP * (15 * jnp.sin(angle) + 3 * torque)
    speed = jnp.clip(speed, -MAX_SPEED, MAX_SPEED)
    return (angle + SECONDS_PER_STEP * speed, speed), -cost


def log_prob(action: jax.Array, mean: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(action, mean, NOISE)


def rollout(params: Params, key: jax.Array) -> tuple[Episode, jax.Array]:
    """One episode with its advantages, and its return. It is ordinary JAX."""

    def act(state: Any, key: jax.Array) -> tuple[Any, Any]:
        seen = observe(*state)
        mean = predict(params["actor"], seen)
        action = mean + NOISE * jax.random.normal(key)
        state, reward = swing(state, action)
        return state, (
            seen,
            action,
            log_prob(action, mean),
            predict(params["critic"], seen),
            reward,
        )

    def look_back(later: Any, step: Any) -> tuple[Any, jax.Array]:
        (advantage, next_value), (value, reward) = later, step
        surprise = REWARD_SCALE * reward + DISCOUNT * next_value - value
        advantage = surprise + DISCOUNT * TRACE_DECAY * advantage
        return (advantage, value), advantage

    first, later = jax.random.split(key)
    start = jax.random.uniform(first, (2,), minval=-1) * jnp.array([jnp.pi, 1])
    end, steps = jax.lax.scan(act, tuple(start), jax.random.split(later, STEPS))
    seen, actions, log_probs, values, rewards = steps
    last = jnp.zeros(()), predict(params["critic"], observe(*end))
    advantages = jax.lax.scan(look_back, last, (values, rewards), reverse=True)[1]
    return Episode(seen, actions, log_probs, advantages, advantages + values), rewards.sum()


def loss(params: Params, batch: Episode) -> jax.Array:
    means, values = (predict(params[name], batch.observations) for name in ("actor", "critic"))
    ratio = jnp.exp(log_prob(batch.actions, means) - batch.log_probs)
    advantages = jax.nn.standardize(batch.advantages, None)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    return jnp.mean(optax.l2_loss(values, batch.targets) / 10 - gain)


def iteration(
    run: Callable[..., Any], episodes: int, state: Any, key: jax.Array
) -> tuple[Any, jax.Array]:
    def update(state: Any, batch: Episode) -> tuple[Any, None]:
        params, moments = state
        updates, moments = OPTIMIZER.update(jax.grad(loss)(params, batch), moments)
        return (optax.apply_updates(params, updates), moments), None

    played, returns = jax.vmap(run, (None, 0))(state[0], jax.random.split(key, episodes))
    batches = jax.tree.map(lambda x: x.reshape(MINIBATCHES, -1, *x.shape[1:]), played)
    return jax.lax.scan(update, state, batches)[0], returns.mean()


def train(run: Callable[..., Any], episodes: int, iterations: int) -> np.ndarray:
    """The seconds since the start and the mean return, at each iteration. Compiling is left out."""
    actor, critic, *keys = jax.random.split(jax.random.key(0), 2 + iterations)
    params = {"actor": new_network(actor), "critic": new_network(critic)}
    state, history = (params, OPTIMIZER.init(params)), []
    step = jax.jit(functools.partial(iteration, run, episodes))
    jax.block_until_ready(step(state, keys[0]))
    start = time.perf_counter()
    for key in keys:
        state, mean_return = jax.block_until_ready(step(state, key))
        history.append((time.perf_counter() - start, float(mean_return)))
    return np.array(history)


def main(argv: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=512 if ON_GPU else 64, help="at a time")
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--output", type=Path, default=Path("ppo.png"), help="a new file")
    args = parser.parse_args(argv)
    if args.episodes < 1 or args.episodes % MINIBATCHES:
        parser.error(
            f"--episodes must be a positive multiple of {MINIBATCHES}, got {args.episodes}"
        )
    if args.iterations < 1:
        parser.error(f"--iterations must be at least 1, got {args.iterations}")
    try:
        files.check_new_picture(args.output)
    except ValueError as error:
        parser.error(str(error))

    figure, histories = Figure(figsize=(6, 4), layout="constrained"), {}
    axes = figure.add_subplot(xlabel="seconds", ylabel="mean return")
    for name, run in ("jk.fuse", jk.fuse(rollout)), ("plain JAX", rollout):
        seconds, returns = histories[name] = train(run, args.episodes, args.iterations).T
        axes.plot(seconds, returns, label=name)
        print(f"{name}: return from {returns[0]:.0f} to {returns[-1]:.0f} in {seconds[-1]:.2f} s")
    axes.legend()
    figure.savefig(args.output)
    print(f"saved {args.output}")
    return histories


if __name__ == "__main__":
    main()
