"""Libraries' samplers and recurrences, on other inputs than those of their adapters' trials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.accelerated import assert_same, rewrites
from support.spellings import Draw

import jaxkern as jk

pytestmark = pytest.mark.on_cpu

DRAWS, TOKENS = 20_000, 24
IDS = np.repeat(np.int32([[0, 5, 5, 0, 2, 0], [1, 1, 0, 1, 3, 3]]), 3, 1)


def gemma(logits, key):
    from gemma.gm.text._sampling import TopPSampling

    return TopPSampling(p=0.8, temperature=1.5).get_next_tokens(logits, key)


def keras_hub(logits, key):
    from keras_hub.src.samplers.top_p_sampler import TopPSampler

    return TopPSampler(p=0.8, seed=1).get_next_token(jax.nn.softmax(logits))


def maxtext(logits, key):
    from maxtext.inference import inference_utils

    return inference_utils.sampling(logits, key, "nucleus", nucleus_topp=0.8)


def tunix(logits, key):
    from tunix.generate import sampler

    return sampler.sample_top_p(logits[:, None], key, 1.5, 0.8, 12)[0]


@pytest.mark.parametrize("sample", [gemma, keras_hub, maxtext, tunix])
def test_a_sampler_keeps_its_distribution(sample):
    args = jnp.tile(Draw(0).normal(TOKENS), (DRAWS, 1)), jax.random.key(0)
    expected, found = sample(*args), jk.accelerate(sample)(*args)
    assert rewrites(sample, *args) == ["sample"]
    assert jax.typeof(found) == jax.typeof(expected)
    expected, found = (np.bincount(x, minlength=TOKENS) / DRAWS for x in (expected, found))
    np.testing.assert_array_equal(found > 0, expected > 0)
    np.testing.assert_allclose(found, expected, atol=0.015)


def tunix_delta_rule(ids):
    from tunix.models.qwen3p5 import model

    return lambda *arrays: model._chunk_gated_delta_rule(*arrays, ids, 8)


def maxtext_delta_rule(ids):
    from maxtext.models import qwen3

    options = {"compute_dtype": jnp.float32, "segment_ids": ids}
    return lambda *x: qwen3.jax_chunk_gated_delta_rule(*x[:5], 8, x[5], True, **options)


@pytest.mark.parametrize("ids", [None, IDS], ids=["whole", "packed"])
@pytest.mark.parametrize("library", [tunix_delta_rule, maxtext_delta_rule])
def test_a_delta_rule(library, ids):
    draw, rule = Draw(0), library(ids)
    query, key, value = draw.normal(3, *IDS.shape, 3, 8) / 3
    decay, beta = jax.nn.sigmoid(draw.normal(2, *IDS.shape, 3))
    args = query, key, value, -decay, beta, draw.normal(2, 3, 8, 8)
    assert rewrites(rule, *args) == ["gated_delta_rule"]
    assert_same(rule, *args)
