"""`quantize`, and `Quantized` as a value and as stored data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import weights
from support.weights import FORMATS

import jaxkern as jk

each_format = pytest.mark.parametrize("format", FORMATS)
NORMAL = np.random.default_rng(0).normal(size=(2, 300, 150)).astype(np.float32)


def error_of(quantized, weight):
    return np.linalg.norm(np.float64(quantized.dequantize()) - weight) / np.linalg.norm(weight)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("int4", {"group_size": 32, "has_zero_points": True}),
        ("int4", {"group_size": 64}),
    ],
)
def test_from_parts_means_what_the_format_defines(format, options):
    quantized, values = weights.drawn(format, (2, 300, 150), **options)
    assert (quantized.shape, quantized.dtype, quantized.format) == (
        values.shape,
        np.float32,
        format,
    )
    np.testing.assert_allclose(quantized.dequantize(), values, rtol=2e-6)


def rounded_by_the_largest(weight, format):
    """The usual scales, which make each group's largest magnitude the largest level."""
    levels = {
        "int4": np.arange(-7, 8),
        "int8": np.arange(-127, 128),
        "fp8": np.float64(
            np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(jnp.float8_e4m3fn)
        ),
    }.get(format, weights.LEVELS.get(format))
    height = weights.GROUP_SIZES.get(format, len(weight))
    groups = weight.reshape(-1, height, weight.shape[1])
    scales = abs(groups).max((1, 2) if format == "fp8" else 1, keepdims=True) / levels.max()
    scales = 2 ** np.floor(np.log2(scales * 1.5)) if format == "mxfp4" else scales
    nearest = abs((groups / scales)[..., None] - levels).argmin(-1)
    return (levels[nearest] * scales).reshape(weight.shape)


@each_format
def test_the_error_is_under_that_of_the_usual_scales(format):
    weight = NORMAL[0, :256, :128]
    usual = np.linalg.norm(rounded_by_the_largest(weight, format) - weight) / np.linalg.norm(weight)
    gain = {"int4": 0.9, "nf4": 0.95}.get(format, 1.001)
    assert error_of(jk.quantize(weight, format), weight) < gain * usual


def test_a_zero_point_follows_a_groups_offset():
    weight = NORMAL + 2
    with_it, without = (jk.quantize(weight, "int4", zero_point=x) for x in (True, False))
    assert error_of(with_it, weight) < 0.75 * error_of(without, weight)


@each_format
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_shape_and_the_dtype_are_kept(format, dtype):
    weight = (NORMAL / 500).astype(dtype)
    quantized = jk.quantize(weight.mT, format, transposed=True)
    assert (quantized.shape, quantized.dtype) == ((2, 150, 300), dtype)
    np.testing.assert_array_equal(
        quantized.dequantize().mT, jk.quantize(weight, format).dequantize()
    )
    assert error_of(quantized, np.float64(weight.mT)) < {"int8": 0.01, "fp8": 0.03}.get(
        format, 0.12
    )


@each_format
def test_zeros_outliers_and_extremes_stay_in_their_groups(format):
    weight = NORMAL[0, :256, :1] * np.repeat(np.float32([0, 1e-30, 1, 1]), 128)
    weight[0, -1] = np.finfo(np.float32).max
    found = np.float64(jk.quantize(weight, format).dequantize())
    assert not found[:, :128].any() and np.isfinite(found).all()
    assert found[0, -1] == pytest.approx(weight[0, -1], rel=0.3)
    for columns in slice(128, 256), slice(256, 384):
        error = np.linalg.norm(found[:, columns] - weight[:, columns])
        assert error < 0.13 * np.linalg.norm(np.float64(weight[:, columns]))


@each_format
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite(format, bad):
    weight = NORMAL[0].copy()
    weight[5, 7] = bad
    with pytest.raises(ValueError, match="weight must be finite"):
        jk.quantize(weight, format)
    assert not jnp.isfinite(jax.jit(lambda w: jk.quantize(w, format).dequantize())(weight)[5, 7])


@each_format
def test_nbytes(format):
    quantized = jax.eval_shape(lambda: jk.quantize(jnp.zeros((4096, 1024), jnp.bfloat16), format))
    bits = {"int4": 4.125, "nf4": 4.25, "mxfp4": 4.25, "int8": 8 + 16 / 4096, "fp8": 8 + 32 / 2048}
    assert 8 * quantized.nbytes == bits[format] * 4096 * 1024


ONES, SCALES = np.ones((128, 16), np.int8), np.ones((1, 16), np.float32)
MISTAKES = {
    "format must be": lambda: jk.quantize(NORMAL, "int3"),
    "group_size of nf4": lambda: jk.quantize(NORMAL, "nf4", group_size=128),
    "only int4 has a zero_point": lambda: jk.quantize(NORMAL, "int8", zero_point=True),
    "2 or more axes": lambda: jk.quantize(NORMAL[0, 0], "int4"),
    "inputs and outputs": lambda: jk.quantize(NORMAL[:, :0], "int4"),
    "values of int4 must be from -8 to 7": lambda: jk.Quantized.from_parts(
        "int4", 8 * ONES, SCALES
    ),
    "values of nf4 must be from 0": lambda: jk.Quantized.from_parts("nf4", -ONES[:9], SCALES),
    "zero_points of int4": lambda: jk.Quantized.from_parts("int4", ONES, SCALES, 9 * ONES[:1]),
    "only int4 has zero_points": lambda: jk.Quantized.from_parts("int8", ONES, SCALES, ONES[:1]),
    r"scales must have shape \(1, 16\)": lambda: jk.Quantized.from_parts("int4", ONES, SCALES.T),
    "scales must be finite": lambda: jk.Quantized.from_parts("int8", ONES, SCALES * np.inf),
    "powers of two": lambda: jk.Quantized.from_parts("mxfp4", ONES[:32], 3 * SCALES),
    "float8_e4m3fn": lambda: jk.Quantized.from_parts("fp8", ONES * 0.3, SCALES[:, :1]),
    "comes from": jk.Quantized,
    r"weight must have shape \(5, outputs\)": lambda: jk.linear(
        jnp.ones(5), jk.quantize(SCALES, "int4")
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_it_is_saved_by_orbax_and_read_only_as_its_own_format(tmp_path):
    saved, other = jk.quantize(NORMAL, "int4", group_size=64), jk.quantize(NORMAL, "nf4")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "w", {"w": saved})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "w", {"w": jax.tree.map(jnp.zeros_like, saved)})
        with pytest.raises(ValueError, match="nf4_v1"):
            checkpointer.restore(tmp_path / "w", {"w": other})
    np.testing.assert_array_equal(restored["w"].dequantize(), saved.dequantize())


def test_a_pickle_of_a_later_version_is_refused():
    state = jk.quantize(NORMAL, "int4").__getstate__()
    with pytest.raises(ValueError, match="has version 2 of the layout"):
        object.__new__(jk.Quantized).__setstate__(state | {"static": (2,)})


def test_it_is_pickled_and_exported():
    weight, x = jk.quantize(NORMAL[0], "mxfp4", transposed=True), NORMAL[1, :2]
    assert b"jaxkern._ops" not in pickle.dumps(weight)
    exported = jax.export.export(jax.jit(jk.Quantized.dequantize))(weight).serialize()
    found = jax.export.deserialize(exported).call(pickle.loads(pickle.dumps(weight)))
    np.testing.assert_array_equal(x @ found.T, x @ weight.dequantize().T)


@pytest.mark.on_cpu
def test_shardings_that_would_cut_a_group_are_refused():
    mesh = jax.make_mesh((4,), ["model"], devices=jax.devices("cpu"))
    weight = jk.quantize(np.ones((256, 64), np.float32), "int4")
    with pytest.raises(ValueError, match=r"multiple of 128 long.* splits 256 into 4"):
        weight.shardings(NamedSharding(mesh, P("model")))
    placed = jax.device_put(weight, weight.shardings(NamedSharding(mesh, P(None, "model"))))
    assert {4 * x.addressable_shards[0].data.size / x.size for x in jax.tree.leaves(placed)} == {1}
