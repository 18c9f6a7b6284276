"""The examples of users' own kernels, on sizes off their tiles."""

from functools import partial

import cuda_activation
import cuda_blur
import cuda_matmul
import cuda_transpose
import cuda_vector_add
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import timing
from PIL import Image
from support.helpers import ON_GPU, compiled_text, kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern.testing._compare import assert_close

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


@pytest.fixture(autouse=True)
def small_and_untimed(monkeypatch):
    measurement = jk.Measurement(1.0, 0, 1.0)
    monkeypatch.setattr(jk, "benchmark", lambda *args: measurement)
    for module in (
        timing,
        cuda_activation,
        cuda_blur,
        cuda_matmul,
        cuda_transpose,
        cuda_vector_add,
    ):
        monkeypatch.setattr(module, "ON_GPU", False)


@pytest.mark.parametrize("kernel", [cuda_vector_add.add, cuda_vector_add.add4], ids=repr)
def test_vector_add(kernel):
    args = normal(1027), normal(1027)
    jk.testing.check(kernel, *args, reference=jnp.add, transforms=["jit", "nested_vmap"])


def test_transpose():
    transforms = ["jit", "jvp", "grad"]
    jk.testing.check(
        cuda_transpose.transpose, normal(37, 70), reference=jnp.transpose, transforms=transforms
    )


def test_matmul():
    args = normal(9, 19), normal(19, 10)
    kernel = partial(cuda_matmul.matmul, TILE=8)
    jk.testing.check(kernel, *args, reference=jnp.matmul, transforms=["jit", "jvp", "hessian"])


@needs_nvrtc
def test_tensor_matmul():
    a, b = normal(3, 70, 33, dtype=np.float16), normal(33, 130, dtype=np.float16)
    product = jax.vmap(cuda_matmul.tensor_matmul, (0, None))
    with jk.implementation("auto"):
        assert_close(product(a, b), a.astype(float) @ b.astype(float), 1e-5)
        assert bool(kernel_calls(compiled_text(product, a, b))) == ON_GPU
    assert "wmma.mma" in cuda_matmul._whole_tiles.inspect(*[np.zeros((64, 64), "f2")] * 2).ptx


def test_blur():
    image, taps = normal(35, 31, 3), normal(17)
    expected = image.astype(float)
    for axis in (0, 1):
        expected = scipy.ndimage.correlate1d(expected, taps, axis, mode="constant")
    assert_close(cuda_blur.blur(image, taps, THREADS=256), expected, 1e-5)
    kernel = partial(cuda_blur.blur, THREADS=128)
    jk.testing.check(kernel, image, taps, reference=cuda_blur.by_shifts, transforms=["jit", "grad"])


def test_blur_saves_a_picture_and_overwrites_nothing(tmp_path, capsys):
    pixels = rng.integers(256, size=(40, 30), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    argv = [str(tmp_path / "in.png"), "--sigma", "1.5", "--output", str(tmp_path / "out.png")]
    assert cuda_blur.main(argv) == pytest.approx(1.5, abs=1e-2)
    expected = scipy.ndimage.gaussian_filter(pixels.astype(float), 1.5, mode="constant", radius=8)
    np.testing.assert_allclose(
        np.asarray(Image.open(tmp_path / "out.png"))[..., 1], expected, atol=0.51
    )
    for bad, message in (argv, "out.png exists"), ([__file__], "cannot identify image"):
        with pytest.raises(SystemExit):
            cuda_blur.main(["--output", str(tmp_path / "other.png"), *bad])
        assert message in capsys.readouterr().err


def test_the_activation_trains_as_in_plain_jax():
    ours, plain = cuda_activation.main()
    assert ours[-1] < ours[0] / 100
    assert_close(ours[:30], plain[:30], 1e-3)


@pytest.mark.parametrize(
    "example", [cuda_vector_add, cuda_transpose, cuda_matmul], ids=lambda m: m.__name__
)
def test_the_script_compares_with_plain_jax(example, capsys):
    with jk.implementation("auto"):
        example.main()
    assert "plain JAX 1000.000 ms" in capsys.readouterr().out
