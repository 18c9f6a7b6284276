"""With the vocabulary sharded, neither the logits nor the weight moves."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import exactly, kernel_calls

import jaxkern as jk
from jaxkern.testing._compare import assert_close

pytestmark = pytest.mark.on_cpu
TOKENS, WIDTH, VOCABULARY = 8, 12, 400
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}
labels = np.int32([0, 399, -100, 100, 99, 200, 7, 301])
rng = np.random.default_rng


def largest_exchange(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = " ".join(re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", hlo))
    return max(
        np.prod(np.int64(shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("name", "shapes", "specs", "limit"),
    [
        ("cross_entropy", [(TOKENS, VOCABULARY)], [P(None, "a")], TOKENS),
        *(
            (
                "linear_cross_entropy",
                [(TOKENS, WIDTH), (WIDTH, VOCABULARY)],
                [spec, P(None, "a")],
                TOKENS * WIDTH,
            )
            for spec in (P("a"), P(None, "a"))
        ),
    ],
    ids=["logits", "tokens", "features"],
)
def test_only_the_small_arrays_are_exchanged(name, shapes, specs, limit, kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    args = [np.float32(rng(i).normal(size=shape)) for i, shape in enumerate(shapes)]

    def passes(loss):
        def of(*args):
            f = lambda *x: loss(*x, labels, **OPTIONS)  # noqa: E731
            gradients = jax.grad(lambda x: jnp.sum(f(*x) ** 2))(args)
            return jax.jvp(f, args, args), gradients

        return of

    expected = exactly(passes(partial(getattr(oracles, name), jnp)), *args)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(passes(getattr(jk, name))).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-4)
        explained = jk.explain(passes(getattr(jk, name)), *placed)
    assert largest_exchange(compiled.as_text()) <= limit
    assert not kernel_calls(compiled.as_text())
    assert "jaxkern_" not in explained and "plain JAX on each shard" in explained


def test_a_cap_keeps_a_shard_of_minus_infinity_out():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    logits = np.where(np.arange(VOCABULARY) < 300, np.zeros((2, 1)), -np.inf).astype(np.float32)
    placed = jax.device_put(logits, NamedSharding(mesh, P(None, "a")))
    losses = jax.jit(partial(jk.cross_entropy, softcap=2.0))(placed, np.int32([0, 299]))
    assert_close(losses, np.log([300, 300]), 1e-6)
