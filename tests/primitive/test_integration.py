"""jaxkern among JAX's own tools: export, debugging, profiles, donation and checkpoint policies."""

import gc
import glob
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from support.helpers import compiled_text, kernel_calls, run_python
from support.table import ATTENTION, LINEAR_CROSS_ENTROPY, RMS_NORM, SELECTIVE_SCAN, each_main_op

import jaxkern as jk
from jaxkern.testing._compare import assert_close

x = np.float32(np.random.default_rng(0).normal(size=(2, 33, 8)))
cube = jk.elementwise(
    "template <class T> __device__ T f(T x) { return x * x * x; }", "f", reference=lambda x: x**3
)


def model(x):
    y, _ = jk.selective_scan(jk.rms_norm(x), jax.nn.softplus(x), -jnp.ones((8, 8)), x, x)
    y = jk.dot_product_attention(*[jk.softmax(y)[:, :, None]] * 3, is_causal=True)
    return jk.segment_sum(cube(y[0, :, 0]), jnp.arange(33) % 3, 3).sum()


def test_export_round_trips_the_kernels():
    f = jax.jit(jax.value_and_grad(model))
    targets = set(re.findall(r"@(jaxkern_\w+)\(", f.lower(x).as_text()))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    restored = jax.export.deserialize(jax.export.export(f, disabled_checks=allowed)(x).serialize())
    assert {"selective_scan_vjp", "elementwise_fwd"} <= set(kernel_calls(restored.mlir_module()))
    assert_close(restored.call(x), f(x), 1e-6)


def test_a_reference_export_runs_without_jaxkern(tmp_path):
    with jk.implementation("reference"):
        (tmp_path / "model").write_bytes(
            jax.export.export(jax.jit(model))(x).serialize(vjp_order=1)
        )
    np.save(tmp_path / "x.npy", x)
    script = f"""
import sys; sys.modules["jaxkern"] = None
import jax, numpy
model = jax.export.deserialize(bytearray(open("{tmp_path}/model", "rb").read()))
value, gradient = jax.value_and_grad(model.call)(numpy.load("{tmp_path}/x.npy"))
print(value, abs(gradient).sum())
"""
    result = run_python("-c", script)
    value, gradient = jax.value_and_grad(model)(x)
    assert result.returncode == 0, result.stderr
    assert_close(list(np.float32(result.stdout.split())), [value, abs(gradient).sum()], 1e-3)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: jk.rms_norm(0 * x, eps=0), r"\(nan\) encountered in jaxkern's rms_norm value"),
        (
            jax.jit(lambda x: jk.cross_entropy(jk.softmax(x), jnp.full((2, 33), 8))),
            "cross_entropy value",
        ),
        (lambda x: jax.vjp(jk.rms_norm, x)[1](jnp.full_like(x, jnp.inf)), "rms_norm gradient"),
    ],
    ids=["eager", "jit", "gradient"],
)
def test_debug_nans_names_the_op(f, message):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        f(x)


def test_the_compiled_program_names_the_op():
    assert "jaxkern.rms_norm" in compiled_text(jk.rms_norm, x)


@pytest.mark.gpu
def test_a_profile_names_the_kernel(tmp_path):
    run = jax.jit(jk.rms_norm).lower(x).compile()
    with jax.profiler.trace(str(tmp_path)):
        run(x).block_until_ready()
    (path,) = glob.glob(f"{tmp_path}/**/*.xplane.pb", recursive=True)
    planes = jax.profiler.ProfileData.from_file(path).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert any("jaxkern::norm_value_kernel" in name for name in names)


@pytest.mark.parametrize(
    "entry", [RMS_NORM, LINEAR_CROSS_ENTROPY, SELECTIVE_SCAN, ATTENTION], ids=lambda e: e.name
)
def test_a_donated_operand_and_checkpoint_policies(entry):
    first, *rest = entry.arguments()
    memory = jax.devices()[0].default_memory().kind

    def loss(first):
        y = jax.tree.leaves(entry.op(checkpoint_name(jnp.sin(first), "input"), *rest))[0]
        return jnp.sum(jnp.cos(checkpoint_name(y, "output")))

    policies = jax.checkpoint_policies
    offloading = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=["output"],
        names_which_can_be_offloaded=["input"],
        offload_src=memory,
        offload_dst="pinned_host",
    )
    gradients = [
        jax.grad(jax.checkpoint(loss, policy=p)) for p in (offloading, policies.dots_saveable)
    ]
    expected = jax.jit(jax.grad(loss))(first)
    assert "<host>" in str(jax.make_jaxpr(gradients[0])(first))
    found = jax.jit(lambda first: [g(first) for g in gradients], donate_argnums=0)(first)
    assert first.is_deleted()
    assert_close(found, [expected] * 2, 1e-5)


@pytest.mark.quick(6)
@each_main_op
def test_a_policy_saves_an_op_by_its_name(entry):
    first, *rest = entry.arguments()

    def loss(first):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(entry.op(first, *rest)))

    def values(f):
        return str(jax.make_jaxpr(jax.value_and_grad(f))(first)).count("jaxkern_fwd")

    policy = jax.checkpoint_policies.save_only_these_names(f"jaxkern.{entry.name}")
    assert (
        values(jax.checkpoint(loss, policy=policy)) == values(loss) < values(jax.checkpoint(loss))
    )


def halfway(x, b):
    return x / 2 + b


def assert_compiles_once(call):
    events = []

    def listener(event, *args, **kwargs):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        jax.clear_caches()
        call()
        assert any("backend_compile" in event for event in events)
        events.clear()
        call()
        assert not any("backend_compile" in event for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.quick(6)
@each_main_op
def test_a_repeated_eager_call_compiles_nothing(entry):
    args = entry.arguments()
    assert_compiles_once(lambda: entry.op(*args))


EAGER_CALLS = {
    "fixed_point": lambda: jk.fixed_point(halfway, x, x),
    "solve": lambda: jax.enable_x64()(jk.solve)(np.eye(4) + 1, np.ones(4)),
    "kmeans": lambda: jk.kmeans(jax.random.key(0), x, 2),
    "sample": lambda: jk.sample(jax.random.key(0), x, top_k=2, top_p=0.5),
    "fuse": lambda: jk.fuse(halfway)(x, x),
}


@pytest.mark.parametrize("name", EAGER_CALLS)
def test_nor_does_that_of_a_function_outside_the_table(name):
    assert_compiles_once(EAGER_CALLS[name])


def test_a_saved_output_is_not_computed_again():
    def loss(x):
        return jnp.sum(jnp.sin(checkpoint_name(jk.rms_norm(x), "y")) ** 2)

    def calls(policy):
        f = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        return str(jax.make_jaxpr(f)(x)).count("jaxkern_fwd")

    policies = jax.checkpoint_policies
    assert (calls(policies.save_only_these_names("y")), calls(policies.nothing_saveable)) == (1, 2)


@pytest.mark.gpu
def test_cupy_arrays_cross_with_no_copy():
    cupy = pytest.importorskip("cupy")
    from jaxkern._primitive import arguments

    theirs = cupy.asarray(x)
    assert arguments.array("", "", theirs).unsafe_buffer_pointer() == theirs.data.ptr
    y = jk.softmax(theirs)
    assert cupy.from_dlpack(y).data.ptr == y.unsafe_buffer_pointer()
    assert_close(cupy.from_dlpack(y).get(), jax.nn.softmax(x), 1e-5)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ten_thousand_calls_leak_nothing():
    script = """
import sys; sys.path[:0] = sys.argv[1:]
from test_integration import *
with jk.implementation("kernel"):
    run = jax.jit(jax.grad(model)).lower(x).compile()
for calls in 1000, 10_000:
    for _ in range(calls):
        run(x).block_until_ready()
    print(resident_bytes())
"""
    result = run_python("-c", script, *map(str, Path(__file__).parents[:2]))
    before, after = map(int, result.stdout.split())
    assert after - before < 2**22 and kernel_calls(compiled_text(model, x))
