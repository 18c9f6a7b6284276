"""`jaxkern.nnx.dot_product_attention` as the `attention_fn` of Flax's layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jaxkern.nnx import dot_product_attention
from jaxkern.testing._compare import assert_close

X = jnp.asarray(np.random.default_rng(0).normal(size=(2, 7, 8)), jnp.float32)
MASK = linen.make_causal_mask(X[..., 0])  # Floats.


def linen_layer(attention_fn=dot_product_attention, seed=0, x=X, sow_weights=False, **options):
    layer = linen.MultiHeadDotProductAttention(
        2, attention_fn=attention_fn, precision="highest", **options
    )
    parameters = layer.init(jax.random.key(0), x, deterministic=True)
    rngs = {"dropout": jax.random.key(seed)}
    return layer.apply(
        parameters, x, mask=MASK, deterministic=False, sow_weights=sow_weights, rngs=rngs
    )


def nnx_layer(attention_fn=dot_product_attention, seed=0, x=X, sow_weights=False, **options):
    layer = nnx.MultiHeadAttention(
        2,
        8,
        attention_fn=attention_fn,
        decode=False,
        precision="highest",
        rngs=nnx.Rngs(0, dropout=seed),
        **options,
    )
    return layer(x, mask=MASK, deterministic=False, sow_weights=sow_weights)


each_layer = pytest.mark.parametrize(
    ("layer", "theirs"),
    [(linen_layer, linen.dot_product_attention), (nnx_layer, nnx.dot_product_attention)],
    ids=["linen", "nnx"],
)


@each_layer
def test_a_masked_layer_is_unchanged(layer, theirs):
    def results(attention_fn):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sum(layer(attention_fn, x=x) ** 2)))(X)

    assert_close(results(dot_product_attention), results(theirs), 1e-5)


@each_layer
@pytest.mark.parametrize("broadcasts", [True, False])
def test_dropout_is_applied(layer, theirs, broadcasts):
    twins = jnp.stack([X[0]] * 2)
    dropped = partial(layer, x=twins, dropout_rate=0.5, broadcast_dropout=broadcasts)
    first = dropped()
    assert not np.allclose(first, layer(theirs, x=twins)) and not np.allclose(
        first, dropped(seed=1)
    )
    assert np.allclose(first[0], first[1], atol=1e-5) == broadcasts


@each_layer
def test_sowing_the_weights_is_refused(layer, theirs):
    with pytest.raises(ValueError, match="sow_weights"):
        layer(sow_weights=True)
