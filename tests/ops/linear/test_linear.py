"""`linear`, with each of its optional parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import exactly, three_passes

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS

LAYOUTS = {
    "one array": {},
    "a transposed pair": {
        "parts": 2,
        "transposed": True,
        "activation": lambda x, y: jnp.sin(x) * y,
    },
    "interleaved": {"interleaved": True, "activation": "geglu"},
    "four parts": {"parts": 4},
    "no gate": {"parts": 2, "activation": "silu"},
}


def layers(parts=1, transposed=False, activation="swiglu", interleaved=False):
    def ours(x, weight, bias, norm, residual):
        weight = tuple(w.T if transposed else w for w in jnp.split(weight, parts, 1))
        options = {"activation": activation, "transposed": transposed, "interleaved": interleaved}
        return jk.linear(
            x, weight, bias, norm=norm, eps=0.5, residual=residual, precision="highest", **options
        )

    def oracle(x, weight, bias, norm, residual):
        hidden = oracles.rms_norm(jnp, x, norm, eps=0.5) @ weight + bias
        return oracles.activate(jnp, hidden, activation, interleaved) + residual

    return ours, oracle


def operands(dtype="float32", activation="swiglu", **_):
    """x, the weight, the bias, the norm's weight and the residual."""
    rng, columns = np.random.default_rng(0), 4 if activation == "silu" else 8
    shapes = (2, 3, 10), (10, columns), columns, 10, (2, 3, 4)
    return [jnp.asarray(rng.normal(0, 0.6, shape), dtype) for shape in shapes]


@pytest.mark.quick(4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_layout(layout, dtype):
    args = operands(dtype, **LAYOUTS[layout])
    ours, oracle = map(three_passes, layers(**LAYOUTS[layout]))
    found = jax.jit(ours)(*args)
    assert found[0].dtype == dtype
    assert_close(found, exactly(oracle, *args), 3 * tolerance_for(args))


@pytest.mark.quick(2)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_a_transform(transform):
    ours, oracle = layers(**LAYOUTS["a transposed pair"])
    jk.testing.check(ours, *operands(), reference=oracle, transforms=[transform])


def test_it_joins_projections_of_unequal_widths_and_keeps_a_wide_residual():
    x, weight, bias, _, _ = operands("bfloat16")
    parts = tuple(jnp.split(weight, [5, 7], 1))
    found = jk.linear(
        x, parts, tuple(jnp.split(bias, [1])), residual=np.full((2, 3, 8), 4096.5, np.float32)
    )
    assert found.dtype == np.float32
    assert_close(found - 4096.5, exactly(lambda x, w, b: x @ w + b, x, weight, bias), 2**-6)
    assert "XLA's matmul" in jk.explain(jk.linear, x, parts)


@pytest.mark.on_cpu
def test_sharded_inputs_on_an_explicit_mesh():
    x, weight, *_ = operands()
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))):
        placed = jax.device_put((x, weight), (P("a", None, "b"), P("b")))
        found = jk.linear(*placed, activation=lambda x, y: x * y, out_sharding=P("a"))
    assert found.sharding.spec == P("a", None, None)
    assert_close(found, exactly(lambda x, w: (x @ w[:, :4]) * (x @ w[:, 4:]), x, weight), 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.ones((3, 4))}, ValueError, r"weight must have shape \(2, outputs\)"),
        (
            {"weight": (np.ones((2, 4)), np.ones((3, 4)))},
            ValueError,
            "the parts of weight may differ",
        ),
        ({"weight": ()}, ValueError, "weight must have 2 axes"),
        ({"bias": np.ones(3)}, ValueError, r"bias must have shape \(4,\)"),
        ({"norm": np.ones(4)}, ValueError, r"norm must have shape \(2,\)"),
        (
            {"activation": "swiglu", "residual": np.ones(4)},
            ValueError,
            r"residual must have shape \(2,\)",
        ),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"activation": lambda x, y, z: x}, TypeError, "activation must have one required"),
        ({"activation": lambda x: x > 0}, TypeError, "activation must return one real number"),
        ({"activation": "relu", "interleaved": True}, ValueError, "interleaved=True needs a gated"),
        (
            {"weight": np.ones((2, 3)), "activation": "geglu"},
            ValueError,
            "a gated activation needs an even",
        ),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=f"linear: {message}"):
        jk.linear(np.ones(2), **{"weight": np.ones((2, 4)), **options})
