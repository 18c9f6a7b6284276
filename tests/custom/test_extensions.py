"""PyTorch extensions, loaded as they are."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern.testing._compare import assert_close

PATH = Path(__file__).parent / "kernels/pytorch.cu"
x = np.float32(np.random.default_rng(0).normal(size=(4, 6)))
INDEX = np.array([5, 0, 5, 2], np.int32)


@functools.cache
def extension():
    return jk.load_extension([PATH])


def pooled(table, bias=0):
    return (0.5 * table.T[INDEX] ** 2 + bias).sum(0)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_wrapper_dispatches_on_the_dtype(dtype):
    with jax.enable_x64(dtype == "float64"):
        cube = jax.jit(lambda x: extension().power(x, extension().Shape.CUBE, gain=2))
        given = x.astype(dtype)
        assert kernel_calls(cube.lower(given).compile().as_text()) == {"kernel_fwd": 1}
        assert cube(given).dtype == dtype
        assert_close(cube(given), 2 * given**3, 5 * np.finfo(dtype).eps)


@needs_nvrtc
@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "transform", ["grad", "jvp", "sharded", "vmap", "vmap_of_grad", "hessian", "shard_map", "scan"]
)
def test_several_launches_and_operations_under_transforms(transform):
    def f(table, bias):
        return extension().pooled(table, INDEX, bias)[0]

    jk.testing.check(f, x, x[:, 0], reference=pooled, transforms=[transform], deterministic=False)


def test_int64_needs_no_x64_and_none_is_an_absent_tensor():
    total, following = extension().pooled(x, INDEX, None)
    assert_close(total, pooled(x), 1e-6)
    assert following.dtype == jnp.int32 and following.tolist() == [6, 1, 6, 3]


@needs_nvrtc
def test_an_argument_that_is_written_comes_back_and_the_callers_stays():
    jk.testing.check(
        extension().running_sum, x, reference=lambda x: x.cumsum(0), transforms=["eager", "grad"]
    )


@pytest.mark.parametrize("with_outputs", [False, True])
def test_an_attached_rule_gives_the_gradient(with_outputs):
    power = jk.load_extension([PATH]).power

    @power.def_vjp(with_outputs=with_outputs)
    def rule(arguments, *rest):
        return [arguments[2] * arguments[0] + sum(rest)]  # Wrong on purpose, so that it shows.

    gradient = jax.vmap(jax.grad(lambda x: power(x, 0, 3.0).sum()))(np.stack([x, -x]))
    assert_close(gradient, 3 * np.stack([x, -x]) + 1 + with_outputs * 3 * x**2, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.power(x[0], 0), RuntimeError, r"pytorch.cu:\d+.*a matrix, not of rank 1"),
        (lambda e: e.power(np.int32(x), 0), RuntimeError, "power.*not implemented for"),
        (lambda e: e.first_rows(x, INDEX[:1]), TypeError, r"pytorch.cu:\d+.*item\(\)"),
        (lambda e: e.power(x), TypeError, "shape"),
        (lambda e: e.power(x, 0, "1"), TypeError, "gain must be"),
        (lambda e: jax.jit(e.power)(x, 0), TypeError, "only tensors may be traced"),
    ],
)
def test_a_call_that_fails_says_why_and_the_next_works(call, error, message):
    with pytest.raises(error, match=message):
        call(extension())
    assert_close(extension().power(x, 0), x**2, 1e-6)


def test_sources_must_be_files(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.cu is not one"):
        jk.load_extension([tmp_path / "absent.cu"])


def _assigned(index, value):
    y = x.copy()
    y[index] = value
    return y


OPERATIONS = {
    "return x.permute({1, 0}).contiguous().view({-1, 8});": x.T.reshape(-1, 8),
    "return x.t().reshape({2, 12}).slice(1, 1, 9, 3);": x.T.reshape(2, 12)[:, 1:9:3],
    "return x.unsqueeze(0).expand({2, -1, -1}).flatten(0, 1);": np.tile(x, (2, 1)),
    "return torch::cat({x.chunk(2, 1)[1], x.narrow(1, -2, 1)}, 1);": x[:, [3, 4, 5, 4]],
    "return x.as_strided({3, 2}, {7, 1}, 2);": x.ravel()[[[2, 3], [9, 10], [16, 17]]],
    "return x.index({Slice(1, None, 2), -1});": x[1::2, -1],
    "auto y = x.clone(); y.select(1, 2).fill_(7); return y;": _assigned(np.s_[:, 2], 7),
    "auto y = x.clone(); auto row = y[1]; y.mul_(2); return row;": 2 * x[1],
    "auto y = x.clone(); y.t()[0].copy_(x.select(1, 5)); return y;": _assigned(
        np.s_[:, 0], x[:, 5]
    ),
    "return (2 * x - x.mean(1, true)).clamp(-1, 1);": np.clip(2 * x - x.mean(1)[:, None], -1, 1),
    "return torch::matmul(x, x.t());": x @ x.T,
    "return (x > 0).to(torch::kFloat).cumsum(0);": np.float32(x > 0).cumsum(0),
    "return torch::full({2}, 1.5, x.options()) / torch::arange(1, 3, x.options());": [1.5, 0.75],
    "return torch::constant_pad_nd(x, {1, 0}, 3);": np.pad(x, [(0, 0), (1, 0)], constant_values=3),
}


def test_views_and_operations_in_a_library_of_two_files(tmp_path):
    cases = "\n".join(f"case {i}: {{ {code} }}" for i, code in enumerate(OPERATIONS))
    (tmp_path / "run.cu").write_text(
        "#include <torch/extension.h>\nusing namespace torch::indexing;\n"
        f"at::Tensor run(const at::Tensor& x, int64_t i) {{ switch (i) {{\n{cases} }} return x; }}"
    )
    (tmp_path / "bind.cpp").write_text(
        """#include <torch/library.h>
        at::Tensor run(const at::Tensor&, int64_t);
        TORCH_LIBRARY(own, m) { m.def("run(Tensor x, int which) -> Tensor"); }
        TORCH_LIBRARY_IMPL(own, CUDA, m) { m.impl("run", &run); }"""
    )
    run = jk.load_extension(tmp_path.iterdir()).run
    for i, (code, expected) in enumerate(OPERATIONS.items()):
        np.testing.assert_allclose(run(x, which=i), np.float32(expected), 1e-5, 1e-6, True, code)


@needs_nvrtc
def test_a_function_that_does_not_compile_spoils_no_other(tmp_path):
    (path := tmp_path / "two.cu").write_text(
        """#include <torch/extension.h>
        at::Tensor bad(at::Tensor x) { return x.no_such_method(); }
        at::Tensor good(at::Tensor x) { return -x; }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("bad", bad); m.def("good", good); }"""
    )
    loaded = jk.load_extension(path)
    np.testing.assert_array_equal(loaded.good(x), -x)
    with pytest.raises(jk.CompileError, match=r"(?s)two.cu:2.*no_such_method"):
        loaded.bad(x)
