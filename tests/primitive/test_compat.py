"""Each thing that jaxkern assumes about JAX's unstable parts. A new release fails here first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.helpers import ON_GPU

import jaxkern as jk
from jaxkern import _jaxpr
from jaxkern._primitive import compat

x = np.arange(8, dtype=np.float32)


def jaxpr_of(f, *args):
    return _jaxpr.open_jaxpr(jax.make_jaxpr(f)(*args))


@pytest.fixture
def mesh():
    return jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))


def test_settings_follow_their_contexts():
    assert compat.matmul_precision() == "default"
    with jax.default_matmul_precision("highest"), jax.debug_nans(True):
        assert compat.matmul_precision() == "highest"
        assert compat.config_value("jax_debug_nans")


def test_only_arrays_with_values_are_concrete():
    seen = []
    jax.eval_shape(lambda x: seen.append(compat.is_concrete(x)), x)
    assert [compat.is_concrete(jnp.asarray(x)), compat.is_concrete(x), *seen] == [
        True,
        False,
        False,
    ]


def test_the_platform_is_that_of_an_array_or_the_default():
    cpu = jax.devices("cpu")[0]
    assert compat.platform_of([x]) == ("cuda" if ON_GPU else "cpu")
    assert compat.platform_of([jax.device_put(x, cpu)]) == "cpu"
    for default in cpu, "cpu":
        with jax.default_device(default):
            assert compat.platform_of() == "cpu"


def test_threefry_gives_the_published_test_vector():
    words = map(np.uint32, (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3))
    assert list(map(int, compat.threefry(*words))) == [0xC4923A9C, 0x483DF7A0]


def test_a_primitive_gets_every_rule():
    platforms = []

    def jvp(primals, tangents):
        assert not compat.is_zero(tangents[0]) and compat.is_zero(compat.zero_tangent(primals[0]))
        return double.bind(*primals), double.bind(*tangents)

    def transpose(cotangents, operand):
        assert compat.is_linear(operand) and compat.aval_of(operand).shape == (8,)
        return double.bind(*cotangents)

    def lower(target, in_avals, out_avals):
        platforms.append(target.platform)
        return lambda x: [2 * x]

    double = compat.define_primitive(
        "double",
        eager=lambda x: compat.compile_and_run(double, x),
        abstract_eval=lambda x: [compat.result_aval(x, x.shape, x.dtype, x.sharding)],
        batch=lambda operands, dims: (double.bind(*operands), dims),
        jvp=jvp,
        transpose=transpose,
        lower=lower,
    )

    def f(x):
        return double.bind(x)[0]

    np.testing.assert_array_equal(jax.vmap(f)(x), 2 * x)
    np.testing.assert_array_equal(jax.grad(lambda x: f(x).sum())(x), np.full(8, 2))
    np.testing.assert_array_equal(jax.vmap(lambda y: y + f(x))(x[:1]), 2 * x[None])
    jax.jit(f).trace(x).lower(lowering_platforms=("tpu",))
    assert set(platforms) == {compat.platform_of(), "other"}


def test_varying_axes_are_read_and_removed(mesh):
    def body(shard):
        assert compat.varying_axes(shard) == {"a"}
        assert not _jaxpr.without_varying_axes(jax.typeof(shard)).manual_axis_type.varying
        traced = jaxpr_of(lambda y: lax.map(lambda z: z + jnp.ones(()), y), shard)
        assert "{a}" in str(traced) or "{V:a}" in str(traced)
        retyped = _jaxpr.without_varying_types(traced)
        assert "pvary" not in str(retyped) and "a}" not in str(retyped)
        return shard + _jaxpr.eval_jaxpr(retyped, [], jnp.zeros(2))[0]

    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    np.testing.assert_array_equal(jax.jit(mapped)(x), x + 1)


def test_a_partitioned_call_inside_a_lowering_sees_its_shards(mesh):
    sharding = NamedSharding(mesh, P("a"))

    def partition(mesh, given, wanted):
        return lambda shard: [shard + shard.size], given, wanted

    def lower(platform, in_avals, out_avals, hint):
        options = {"partition": partition, "sharding_rule": "i -> i", "cache_key": "the key"}
        return lambda x: compat.call_partitioned(
            lambda x: [x], [x], jax.typeof(x).sharding.mesh, **options
        )

    rules = dict.fromkeys(["eager", "batch", "jvp"])
    primitive = compat.define_primitive(
        "p", abstract_eval=lambda x, hint: [x], lower=lower, **rules
    )
    f = jax.jit(lambda x: primitive.bind(x, hint=compat.devices_hint())[0])
    placed = jax.device_put(x, sharding)
    np.testing.assert_array_equal(f(placed), x + 2)
    assert "the key" in f.lower(placed).as_text()
    assert "custom_partitioning" not in str(jax.make_jaxpr(f)(placed))


def test_nested_equations_dead_code_and_tags():
    def f(x, y):
        jnp.cos(x)
        return lax.map(lambda z: compat.tag(jnp.sin(z), "here"), x), y + 1

    jaxpr = jaxpr_of(f, x, x)
    live = {eqn.primitive.name for eqn in _jaxpr.equations(_jaxpr.without_dead_code(jaxpr))}
    assert "sin" in live and "cos" not in live
    assert list(filter(None, map(_jaxpr.tag_of, _jaxpr.equations(jaxpr)))) == ["here"]
    assert [_jaxpr.inputs_used_by(jaxpr, i) for i in (0, 1)] == [[True, False], [False, True]]


def test_row_major_constrains_a_layout_and_keeps_the_values():
    x = np.arange(6.0, dtype=np.float32).reshape(2, 3)
    transpose = jax.jit(lambda x: compat.row_major({"x": x.T}))
    assert "LayoutConstraint" in transpose.lower(x).as_text()
    np.testing.assert_array_equal(transpose(x)["x"], x.T)


def test_a_tag_can_be_transposed():
    assert jax.linear_transpose(lambda x: compat.tag(2 * x, "here"), 1.0)(3.0) == (6,)


def test_a_symbolic_zero_becomes_an_array():
    assert compat.instantiated(compat.Zero(jax.typeof(x))).tolist() == [0] * 8
    assert compat.instantiated(x) is x


def test_programs_differ_by_their_literals_and_options():
    def program(factor, eps):
        return jaxpr_of(lambda x: jk.rms_norm(x * factor, eps=eps), x)

    assert _jaxpr.is_same_program(program(2, 0.5), program(2, 0.5))
    assert not _jaxpr.is_same_program(program(2, 0.5), program(2 + 2**-22, 0.5))
    assert not _jaxpr.is_same_program(program(2, 0.5), program(2, 0.25))


def test_a_jaxpr_is_interpreted_with_constants_and_nested_calls():
    inlined = []

    def evaluate(eqn, operands):
        if body := _jaxpr.inlined_jaxpr(eqn):
            inlined.append([aval.shape for aval in _jaxpr.equation_types(eqn)[0]])
            return _jaxpr.interpret(body, operands, evaluate)
        return _jaxpr.bind_equation(eqn, operands)

    closed = jax.make_jaxpr(lambda y: jax.nn.relu(jax.jit(lambda z: z * x - 4)(y)))(x)
    np.testing.assert_array_equal(_jaxpr.interpret(closed, [x], evaluate)[0], (x * x - 4).clip(0))
    assert inlined


@pytest.mark.parametrize(
    ("f", "is_view"),
    [
        (lambda x: x.reshape(8), True),
        (lambda x: x.transpose(1, 0, 2), True),
        (lambda x: lax.squeeze(x, [1]), True),
        (lambda x: lax.expand_dims(x, [0]), True),
        (lax.optimization_barrier, True),
        (lambda x: x.transpose(2, 1, 0), False),
        (lambda x: lax.reshape(x, (8,), (2, 1, 0)), False),
        (lambda x: x[:1], False),
        (lambda x: x.astype(jnp.int32), False),
        (lax.sin, False),
    ],
)
def test_views(f, is_view):
    (eqn,) = jaxpr_of(f, x.reshape(2, 1, 4)).eqns
    assert _jaxpr.is_view(eqn) == is_view


def test_an_ffi_call_is_taken_apart():
    call = jax.ffi.ffi_call("t", jax.ShapeDtypeStruct((8,), "f"), input_output_aliases={1: 0})
    negation, eqn = jaxpr_of(lambda x: call(x, -x, name="n"), x).eqns
    assert _jaxpr.ffi_call_of(eqn) == ("t", {"name": "n"}, {1: 0})
    assert _jaxpr.ffi_call_of(negation) is None


def test_a_pullbacks_computed_residuals_can_be_replaced():
    @jax.custom_vjp
    def f(a, b):
        return a * b

    f.defvjp(lambda a, b: (a * b, (a, a + b)), lambda saved, g: (saved[1] * g, saved[0] * g))

    @jax.jit
    def gradients(a, b):
        (position,) = _jaxpr.computed_residuals(lambda a, b: jax.vjp(f, a, b)[1], a, b)
        leaves, tree = jax.tree.flatten(jax.vjp(f, a, b)[1])
        leaves[position] = jnp.full(8, 7.0)
        return jax.tree.unflatten(tree, leaves)(jnp.ones(8))

    np.testing.assert_array_equal(gradients(x, -x), [np.full(8, 7), x])
