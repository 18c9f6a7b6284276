"""Every pair of a transform, a kind of mesh and a dtype, with the ops of the table in turn."""

import contextlib
from functools import partial

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.table import MAIN_OPS

import jaxkern as jk
from jaxkern.testing._transforms import TRANSFORMS

MESHES = ("none", "auto", "explicit", "manual")
DTYPES = ("float32", "bfloat16", "float64", "float16")


def cases():
    """A Latin square of meshes and dtypes for each transform."""
    transforms = [name for name in TRANSFORMS if name not in ("shard_map", "sharded")]
    for i, transform in enumerate(transforms):
        for j, mesh in enumerate(MESHES):
            dtype = DTYPES[(i + j) % len(DTYPES)]
            entries = [entry for entry in MAIN_OPS if dtype not in entry.plain_dtypes]
            entry = entries[(i * len(MESHES) + j) % len(entries)]
            name = f"{transform}-{mesh}-{dtype}-{entry.name}"
            marks = [] if mesh == "none" else [pytest.mark.on_cpu]
            yield pytest.param(transform, mesh, dtype, entry, id=name, marks=marks)


def sharded_over_batch(entry, kind, mesh):
    def op(*args):
        specs = tuple(P("a") if i in entry.batched else P() for i in range(len(args)))
        if kind == "manual":
            return jax.shard_map(entry.op, mesh=mesh, in_specs=specs, out_specs=P("a"))(*args)
        place = jax.sharding.reshard if kind == "explicit" else jax.lax.with_sharding_constraint
        shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
        return place(entry.op(*place(args, shardings)), NamedSharding(mesh, P()))

    return op


@pytest.mark.parametrize(("transform", "kind", "dtype", "entry"), list(cases()))
def test_transform_on_a_mesh(transform, kind, dtype, entry, lowered_targets):
    op = partial(entry.op)  # A new function, or `jit` might reuse an earlier test's program.
    with contextlib.ExitStack() as stack:
        # Set globally, since XLA partitions on its own threads, which see no context manager.
        jax.config.update("jax_enable_x64", dtype == "float64")
        stack.callback(jax.config.update, "jax_enable_x64", False)
        if kind != "none":
            devices = jax.devices("cpu")
            axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
            mesh = jax.make_mesh((4,), ("a",), (axis_type,), devices=devices)
            stack.enter_context(jax.set_mesh(mesh))
            op = sharded_over_batch(entry, kind, mesh)
        if transform == "eager":
            jax.clear_caches()
        args = entry.arguments((4, 3), dtype=dtype)
        jk.testing.check(op, *args, reference=entry.reference, transforms=[transform])
    entry = entry.in_dtype(dtype)
    # Second derivatives with constant tangents need only the definition.
    if TRANSFORMS[transform].order < 2 and entry.targets("fwd"):
        assert lowered_targets & entry.targets("fwd", "jvp", "vjp")
