"""Version 1 of `Quantized`'s layout never changes. Nor may the file that holds it."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from support.weights import FORMATS

import jaxkern as jk

# For each format: a weight, the arguments of `from_parts` that made it, and its values.
STORED = pickle.loads(Path(__file__).with_name("quantized_v1.pickle").read_bytes())


@pytest.mark.parametrize("format", FORMATS)
def test_a_stored_weight_keeps_its_meaning_and_its_leaves(format):
    weight, parts, values = STORED[format]
    np.testing.assert_allclose(weight.dequantize(), values, rtol=2e-6)
    again = jk.Quantized.from_parts(format, *parts, dtype="float32")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), again, weight)
    keys = [path[0].key for path, _ in jax.tree.leaves_with_path(again)]
    assert keys == [f"{format}_v1", "scales", "zero_points"][: 2 + (format == "int4")]
