import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support.accelerated import assert_same, rewrites
from support.spellings import Draw

import jaxkern as jk

pytestmark = pytest.mark.on_cpu

ARGS = Draw(0).normal(2, 8, 9), Draw(1).normal(8, 1, 4)


def convolution(x, weight, bias=None):
    y = jax.lax.conv_general_dilated(x, weight, [1], [(3, 0)], feature_group_count=len(weight))
    return y if bias is None else y + bias[:, None]


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("keras_hub.src.models.qwen3_5.qwen3_5_gated_delta_net")
    module._causal_conv1d = convolution
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_an_adapter_stands_in_only_for_the_accelerated_call(library):
    model = jax.jit(lambda *args: library._causal_conv1d(*args))
    assert "causal_conv1d" not in jk.explain(model, *ARGS)
    assert rewrites(model, *ARGS) == ["causal_conv1d"]
    assert rewrites(model, *ARGS, skip=["scan"]) == []
    assert "causal_conv1d" not in jk.explain(model, *ARGS)
    assert_same(model, *ARGS)
    assert library._causal_conv1d is convolution


def test_another_thread_gets_the_original(library):
    def model(x):
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(jax.make_jaxpr(library._causal_conv1d), *ARGS).result()
        return x + ("conv_general_dilated" in str(other))

    assert jk.accelerate(model)(np.float32(0)) == 1


def test_an_error_restores_the_original(library):
    with pytest.raises(ZeroDivisionError):
        jk.accelerate(lambda: 1 / 0)()
    assert library._causal_conv1d is convolution


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda x, weight, bias=None: convolution(x, weight[..., ::-1], bias), "other results"),
        (lambda x, weight, bias=None, stride=1: convolution(x, weight, bias), "other parameters"),
    ],
)
def test_a_function_that_has_changed_is_left_alone(library, changed, reason):
    def model(*args):
        return library._causal_conv1d(*args)

    library._causal_conv1d = changed
    assert reason in jk.explain(jk.accelerate(model), *ARGS)
    assert_same(model, *ARGS)
