"""Drivers and cards that a build may meet, as mocks."""

import re

import jax
import jax.numpy as jnp
import pytest
from support.helpers import kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern import _gpu, _native
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import Unsupported

pytestmark = pytest.mark.on_cpu
x = jax.ShapeDtypeStruct((2**13, 2**10), jnp.float32)


def for_cuda(f, *args):
    return (
        jax.jit(lambda *args: f(*args)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    )


@pytest.fixture
def machine(monkeypatch):
    def set_up(cards=(90,), driver=(13, 0), built="80-real 90", toolkit=(13, 0)):
        monkeypatch.setattr(_gpu, "capabilities", lambda: list(cards))
        monkeypatch.setattr(_gpu, "driver_version", lambda: driver)
        monkeypatch.setattr(_native, "CUDA_ARCHITECTURES", built)
        monkeypatch.setattr(_native, "CUDA_VERSION", toolkit)
        for op in "rms_norm", "layer_norm", "fixed_point":
            monkeypatch.setitem(_native.TARGETS, ("cuda", f"jaxkern_{op}_fwd"), lambda sizes: 0)
        _native.warn_once.cache_clear()
        jax.clear_caches()

    yield set_up
    jax.clear_caches()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"built": "90a"},
        {"cards": [103], "built": "100f"},
        {"cards": [86, 90]},
        {"cards": [120]},
        {"toolkit": (13, 2)},
        {"toolkit": (12, 6)},
    ],
    ids=str,
)
def test_the_kernels_run(machine, settings):
    machine(**settings)
    assert kernel_calls(for_cuda(jk.rms_norm, x)) == {"rms_norm_fwd": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cards": [75]}, "need sm_80 or later, and this card is sm_75"),
        ({"cards": [100], "built": "90a"}, "no code for this sm_100 card"),
        ({"cards": [120], "built": "100f"}, "no code for this sm_120 card"),
        ({"cards": [75], "built": ""}, "need sm_80 or later"),
        ({"driver": (12, 8)}, "CUDA 13.0, and the driver has 12.8; upgrade the driver, or install"),
        ({"cards": [80, 90], "built": "90"}, "no code for this sm_80 card; install"),
        ({"cards": [120], "toolkit": (13, 2)}, "needs its PTX, but it was built with CUDA 13.2"),
    ],
    ids=str,
)
def test_plain_jax_runs_with_one_warning(machine, settings, message):
    machine(**settings)
    with jk.implementation("auto"), pytest.warns(RuntimeWarning, match=message) as caught:
        assert not kernel_calls(for_cuda(lambda x: jk.layer_norm(jk.rms_norm(x)), x))
    assert len(caught) == 1


@pytest.mark.parametrize(("driver", "target"), [((12, 2), "rms_norm"), ((12, 3), "fixed_point")])
def test_the_while_node_needs_a_driver_that_has_it(machine, driver, target):
    machine(driver=driver, toolkit=(12, 6))
    text = for_cuda(lambda x: jk.fixed_point(lambda s: (jk.rms_norm(s[1]), s[0]), (x, x)).value, x)
    assert set(kernel_calls(text)) == {f"{target}_fwd"}
    assert ("stablehlo.while" in text) == (target == "rms_norm")


@needs_nvrtc
@pytest.mark.parametrize(
    ("version", "driver", "card", "message"),
    [
        ((13, 0), (12, 8), 90, r'cannot load code from NVRTC 13.0; install the extra "cuda12"'),
        ((13, 0), (13, 0), 35, r'does not know this sm_35 card; install the extra "cuda12"'),
        ((13, 0), (13, 0), 990, "upgrade nvidia-cuda-nvrtc"),
    ],
)
def test_an_unsuitable_nvrtc_is_named(machine, monkeypatch, version, driver, card, message):
    machine(driver=driver)
    monkeypatch.setattr(nvrtc, "_version", lambda: version)
    with pytest.raises(Unsupported, match=message):
        nvrtc.check_usable(card)


@needs_nvrtc
def test_a_kernel_compiled_for_hopper_carries_ptx_for_other_cards(monkeypatch):
    monkeypatch.setattr(nvrtc, "local_compiler", lambda: nvrtc.Nvrtc("H100", 227 << 10, 90))
    text = for_cuda(jk.elementwise("__device__ float f(float x) { return 3 * x; }", "f"), x)
    assert re.findall(r"\.target (\w+)", text[text.index(" ptx = ") :])[0] == "sm_80"
