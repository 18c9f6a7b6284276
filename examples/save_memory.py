"""The memory and the time of a step of scan layers, with donation, checkpoints and offloading."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from timing import ON_GPU, normal

import jaxkern as jk

BATCH, LENGTH, WIDTH, LAYERS, STATES = (8, 4096, 2048, 24, 16) if ON_GPU else (2, 64, 32, 4, 16)
OFFLOADING = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["input"],
    offload_src="device",
    offload_dst="pinned_host",
)


def layer(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, None]:
    x = checkpoint_name(x, "input")
    u = jk.rms_norm(x) @ weight.astype(x.dtype)
    rates, dt = -jnp.ones((WIDTH, STATES)), 0.1 * jax.nn.sigmoid(u)
    return x + jk.selective_scan(u, dt, rates, u[..., :STATES], u[..., -STATES:])[0], None


def step(wrap: Callable[..., Any], weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def loss(weights: jax.Array) -> jax.Array:
        return jnp.mean(jax.lax.scan(wrap(layer), x, weights)[0].astype(jnp.float32) ** 2)

    gradient = jax.grad(loss)(weights)
    return weights - 1e-3 * gradient, jnp.linalg.norm(gradient.ravel())


def main() -> list[float]:
    x, norms = normal(BATCH, LENGTH, WIDTH, dtype=jnp.bfloat16), []
    print(f"{'':26}{'device MiB':>11}{'host MiB':>10}{'ms':>8}")
    ways: list[tuple[str, Any, tuple[int, ...]]] = [
        ("everything saved", lambda f: f, ()),
        ("weights donated", lambda f: f, (0,)),
        ("and layers checkpointed", jax.checkpoint, (0,)),
        ("and their inputs offloaded", functools.partial(jax.checkpoint, policy=OFFLOADING), (0,)),
    ]
    for label, wrap, donated in ways:
        weights = normal(LAYERS, WIDTH, WIDTH, seed=1) / WIDTH**0.5
        compiled = (
            jax.jit(functools.partial(step, wrap), donate_argnums=donated)
            .lower(weights, x)
            .compile()
        )
        weights, norm = compiled(weights, x)
        norms.append(float(norm))
        start = time.perf_counter()
        jax.block_until_ready(compiled(weights, x))
        seconds, used = time.perf_counter() - start, compiled.memory_analysis()
        assert used
        total = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        device, host = (
            (total - used.alias_size_in_bytes) / 2**20,
            used.host_temp_size_in_bytes / 2**20,
        )
        print(f"{label:26}{device:11,.0f}{host:10,.0f}{seconds * 1e3:8.1f}", flush=True)
    return norms


if __name__ == "__main__":
    main()
