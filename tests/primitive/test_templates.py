"""Kernel templates: what NVRTC makes of them, and when they are compiled. None needs a GPU."""

import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support import emulation
from support.helpers import all_kernel_calls, needs_nvrtc, three_passes

import jaxkern as jk
from jaxkern import _gpu, _native
from jaxkern._jit import cards, instances, nvrtc
from jaxkern._jit.compiler import Unsupported
from jaxkern._primitive import rehearsal

pytestmark = [pytest.mark.on_cpu, needs_nvrtc]


def narrow(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def wide(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def attention(width, value_width, **options):
    op = partial(jk.dot_product_attention, sinks=jnp.zeros(2), **options)
    return three_passes(op), *[narrow(256, 2, width)] * 2, narrow(256, 2, value_width)


def modified_attention(width):
    def attend(q, k, v, bias, table):
        return jk.dot_product_attention(
            q,
            k,
            v,
            bias,
            mask_mod=lambda b, h, i, j: abs(i // 16 - j // 16) < 3,
            score_mod=lambda x, b, h, i, j: x / table[h, jnp.clip(i - j, 0, 8)],
        )

    return three_passes(attend), *[narrow(256, 2, width)] * 3, narrow(256, 256), wide(2, 9)


def delta_rule(steps, width, *decay):
    rows = [narrow(steps, 2, width)] * 3
    return three_passes(jk.gated_delta_rule), *rows, wide(steps, 2, *decay), wide(steps, 2)


def experts(x, w_in, w_out, gates):
    return jk.moe(x, w_in, w_out, jnp.zeros(gates.shape, jnp.int32), gates)


MOE = three_passes(experts), narrow(64, 32), narrow(2, 32, 64), narrow(2, 32, 32), wide(64, 2)
PROGRAMS = {
    "attention of 64": lambda: attention(64, 64),
    "attention of 128": lambda: attention(128, 128, softcap=9.0, segment_ids=jnp.zeros(256, int)),
    "attention of 192": lambda: attention(192, 128),
    "attention of 256": lambda: attention(256, 256),
    "attention of 576": lambda: attention(576, 512),
    "attention with functions": lambda: modified_attention(128),
    "attention with dropout": lambda: attention(
        64, 64, dropout_rate=0.1, dropout_key=jax.random.key(0)
    ),
    "float32 attention": lambda: (three_passes(jk.dot_product_attention), *[wide(256, 2, 64)] * 3),
    "decoding": lambda: (jk.dot_product_attention, narrow(1, 2, 64), *[narrow(999, 2, 64)] * 2),
    "paged decoding": lambda: (
        lambda x, pages: jk.cached_attention(
            x, x, x, (pages,) * 2, 9, page_table=jnp.arange(40)[None]
        ),
        narrow(1, 1, 2, 256),
        narrow(40, 16, 2, 256),
    ),
    "a latent cache": lambda: (
        lambda x, keys: jk.cached_attention(x, x[:, :, :1], None, (keys, None), 9, value_size=192),
        narrow(1, 1, 16, 256),
        narrow(1, 999, 1, 256),
    ),
    "few rows": lambda: (
        lambda x, w: [
            jk.linear(x, w, norm=x[0], activation="swiglu", transposed=t) for t in (True, False)
        ],
        narrow(2, 1024),
        narrow(1024, 1024),
    ),
    "experts": lambda: MOE,
    "float32 experts": lambda: (MOE[0], *(wide(*x.shape) for x in MOE[1:])),
    "delta rule": lambda: delta_rule(256, 128),
    "delta rule in segments": lambda: delta_rule(8192, 64),
    "delta rule by channel": lambda: delta_rule(256, 128, 128),
    "delta rule of 256": lambda: delta_rule(256, 256),
    "mamba-2": lambda: (
        three_passes(jk.linear_attention),
        *[narrow(256, 1, 128)] * 2,
        narrow(256, 4, 64),
        wide(256, 4),
    ),
    "search": lambda: (jk.nearest_centroid, narrow(999, 128), narrow(128, 128)),
    "float32 search": lambda: (jk.nearest_centroid, wide(999, 128), wide(128, 128)),
}


def for_cuda(f, *args):
    return jax.jit(lambda *x: f(*x)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture(autouse=True)
def one_hopper_card(monkeypatch):
    monkeypatch.setattr(_gpu, "capabilities", lambda: [90])
    monkeypatch.delenv("JAXKERN_MMA_SYNC", raising=False)
    # Whether the kernels that are compiled ahead of time were built is of no concern here.
    monkeypatch.setattr(_native, "missing_reason", lambda *_: "this test leaves them out")
    monkeypatch.setattr(instances, "_jobs", {})
    monkeypatch.setattr(rehearsal, "_noted", {})
    jax.clear_caches()
    yield
    instances.finish(list(instances._jobs))
    jax.clear_caches()


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The instances that get compiled, from an empty cache, by a stand-in for NVRTC."""
    built = []

    def build(instance, digest):
        built.append(instance)
        return instances.Compiled(digest, b"image", 128, 0, "ptx" * instance.card.is_portable)

    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(instances, "build", build)
    return built


@pytest.mark.quick(3)
@pytest.mark.parametrize("capability", [90, 89])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_instance_compiles_for_a_gpu_and_keeps_its_gemms_in_flight(
    program, capability, monkeypatch
):
    monkeypatch.setattr(_gpu, "capabilities", lambda: [capability])
    monkeypatch.setattr("jaxkern._primitive.compat.platform_of", lambda *_: "cuda")
    for_cuda(*PROGRAMS[program]())
    assert instances._jobs
    for instance, job in instances._jobs.items():
        compiled = job.result()
        assert compiled.image.startswith(b"\x7fELF") and not compiled.ptx
        assert "Potential Performance Loss" not in compiled.log, instance
        if capability == 90 and "consumers" in dict(instance.settings):
            # With any other number, a consumer's setmaxnreg would wait for ever.
            assert f"Used {2**16 // compiled.threads // 8 * 8} registers" in compiled.log, instance


def test_the_batch_and_the_length_are_no_part_of_an_instance(builds):
    attend = partial(jk.dot_product_attention, sinks=jnp.zeros(2))
    for_cuda(attend, *[narrow(1, 256, 2, 64)] * 3)
    first = set(builds)
    for_cuda(attend, *[narrow(7, 1999, 2, 56)] * 3)
    assert len(builds) == len(first) == 3


def test_a_later_process_reads_the_cache(builds):
    text = for_cuda(*MOE)
    count = len(builds)
    instances._jobs.clear()
    jax.clear_caches()
    assert all_kernel_calls(for_cuda(*MOE)) == all_kernel_calls(text)
    assert len(builds) == count > 0


def test_all_kernels_of_a_program_compile_side_by_side_and_no_others(builds, monkeypatch):
    """The first compile does not end until that of the program's last call has begun."""
    has_begun, build = threading.Event(), instances.build

    def waiting_build(instance, digest):
        if instance.name == "chunk_gradient":
            has_begun.set()
        assert has_begun.wait(30)
        return build(instance, digest)

    def loss(x):
        x = jk.gated_delta_rule(x, x, x, None, jnp.ones(x.shape[:2]))[0]
        return jk.dot_product_attention(x, x, x, sinks=jnp.zeros(2)).sum()

    monkeypatch.setattr(instances, "build", waiting_build)
    with ThreadPoolExecutor(64) as pool:
        monkeypatch.setattr(instances, "_pool", lambda: pool)
        text = for_cuda(jax.grad(loss), narrow(256, 2, 64))
    assert {x.symbol for x in builds} == set(re.findall(r"symbol=(\w+)", text))


def test_a_long_wait_is_explained_once(builds, monkeypatch, caplog):
    build = instances.build
    monkeypatch.setattr(instances, "build", lambda *args: time.sleep(0.05) or build(*args))
    monkeypatch.setattr(instances, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(instances._Wait, "seconds", 0)
    monkeypatch.setattr(rehearsal, "upcoming_kernels", lambda problem: ())
    with caplog.at_level(logging.WARNING, "jaxkern"):
        for_cuda(*MOE)
    (message,) = caplog.messages
    assert "compiling kernels for this card" in message and "slots" in message


def test_an_export_has_kernels_for_every_card(builds):
    f, *args = PROGRAMS["search"]()
    assert ".1.image" not in for_cuda(f, *args)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxkern_wide_centroid_search_fwd")]
    exported = jax.export.export(jax.jit(f), platforms=["cuda"], disabled_checks=allowed)(*args)
    assert {x.card for x in builds} == {cards.HOPPER, cards.PORTABLE}
    assert 'wide_search.1.ptx = "ptx"' in exported.mlir_module()


def test_an_export_runs_with_no_compiler_but_not_in_another_build(monkeypatch):
    emulation.emulate(monkeypatch, "experts")
    args = jnp.ones((4, 8), jnp.float16), jnp.ones((1, 8, 8), jnp.float16), jnp.array([3])
    target = f"jaxkern_grouped_gemm_out{emulation.SUFFIX}"
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target)]

    def stored():
        jax.clear_caches()
        export = jax.export.export(jax.jit(jk.ragged_dot), disabled_checks=allowed)
        return jax.export.deserialize(export(*args).serialize())

    own = stored()
    monkeypatch.setattr(_native, "HEADERS_DIGEST", "of another build")
    other = stored()
    monkeypatch.setattr(instances, "start", None)
    assert own.call(*args)[:, 0].tolist() == [8, 8, 8, 0]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="export it again"):
        other.call(*args).block_until_ready()


def test_with_no_compiler_plain_jax_runs_and_one_message_gives_the_remedy(monkeypatch):
    def missing():
        raise Unsupported(f"NVRTC is missing; {nvrtc._install(13)}")

    monkeypatch.setattr(nvrtc, "_version", missing)
    _native.warn_once.cache_clear()
    with jk.implementation("auto"), pytest.warns(RuntimeWarning, match='extra "cuda13"') as caught:
        for name in "attention of 64", "experts", "delta rule", "search":
            assert not all_kernel_calls(for_cuda(*PROGRAMS[name]()))
    assert len(caught) == 1


def test_explain_prints_each_configuration_and_compiles_none(builds, monkeypatch):
    monkeypatch.setattr("jaxkern._primitive.compat.platform_of", lambda *_: "cuda")
    attend = partial(jk.dot_product_attention, softcap=9.0)
    lines = jk.explain(attend, narrow(256, 2, 192), narrow(256, 2, 192), narrow(256, 2, 64))
    assert lines.splitlines()[1] == (
        "  flash_value for sm_90a: pass=value, key_tiles=3, value_tiles=1, slices=1, "
        "columns=64, consumers=2, max_stages=5, has_softcap"
    )
    assert not builds


def test_hopper_can_run_the_code_of_other_cards(builds, monkeypatch):
    monkeypatch.setenv("JAXKERN_MMA_SYNC", "1")
    for_cuda(*MOE)
    assert {(x.card.architecture, x.card.consumers) for x in builds} == {("sm_90", 1)}
