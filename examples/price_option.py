"""Prices a European and an Asian call by Monte Carlo in `jk.fuse`, with their sensitivities."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from timing import ON_GPU, print_times

import jaxkern as jk

STRIKE, YEARS, DATES = 100.0, 1.0, 52
MARKET = {"spot": 100.0, "rate": 0.03, "volatility": 0.2}


def payoffs(key: jax.Array, market: dict[str, Any]) -> jax.Array:
    """Both calls' discounted payoffs on one path. The Asian one takes the path's mean."""
    rate, volatility, dt = market["rate"], market["volatility"], YEARS / DATES

    def step(date: jax.Array, state: Any) -> Any:
        shock = jax.random.normal(jax.random.fold_in(key, date))
        spot = state[0] * jnp.exp((rate - volatility**2 / 2) * dt + volatility * dt**0.5 * shock)
        return spot, state[1] + spot / DATES

    ends = jax.lax.fori_loop(0, DATES, step, (market["spot"], 0.0))
    return jnp.exp(-rate * YEARS) * jnp.maximum(jnp.stack(ends) - STRIKE, 0)


def black_scholes(market: dict[str, Any]) -> jax.Array:
    discounted, spread = (
        STRIKE * jnp.exp(-market["rate"] * YEARS),
        market["volatility"] * YEARS**0.5,
    )
    d = jnp.log(market["spot"] / discounted) / spread + spread / 2
    return market["spot"] * norm.cdf(d) - discounted * norm.cdf(d - spread)


def estimate(of_path: Callable[..., jax.Array], keys: jax.Array, market: Any) -> Any:
    def prices(market: Any) -> jax.Array:
        return jax.vmap(of_path, (0, None))(keys, market).mean(0)

    return {"price": prices(market), **jax.jacfwd(prices)(market)}


def main() -> tuple[Any, Any]:
    keys = jax.random.split(jax.random.key(0), 2**22 if ON_GPU else 2**14)
    ours, plain = (jax.jit(functools.partial(estimate, f)) for f in (jk.fuse(payoffs), payoffs))
    found = jax.device_get(ours(keys, MARKET))
    exact = {"price": black_scholes(MARKET), **jax.grad(black_scholes)(MARKET)}
    print(f"{'':18}{'European':>10}{'exactly':>10}{'Asian':>10}")
    for name, value in exact.items():
        label = name if name == "price" else f"d / d {name}"
        print(f"{label:18}{found[name][0]:10.4f}{value:10.4f}{found[name][1]:10.4f}")
    print_times(f"{len(keys):,} paths", ours, plain, keys, MARKET)
    return found, exact


if __name__ == "__main__":
    main()
