"""What primitives need of JAX's unstable modules. Each function here has a test of its own.

Only this file, `_jaxpr` and the translator in `_fuse` import `jax.core`, `jax.extend`,
`jax.interpreters` or `jax.experimental`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray, Tracer
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.core.primitives import name_p
from jax.extend.random import threefry2x32_p
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxkern import _jaxpr

__all__ = ["Primitive", "ShapedArray", "Zero"]

Zero = ad.Zero
_T = TypeVar("_T")


class Shaped(Protocol):
    """An array, an abstract value or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def size(self) -> int: ...


# Settings and devices


def config_value(name: str) -> Any:
    """The current value of one of JAX's options, such as "jax_enable_x64"."""
    return getattr(jax.config, name)


def matmul_precision() -> str:
    return config_value("jax_default_matmul_precision") or "default"


def is_concrete(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a JAX array whose values are known while tracing."""
    return isinstance(x, jax.Array) and not isinstance(x, Tracer)


def is_traced(x: object) -> bool:
    return isinstance(x, Tracer)


def platform_of(arrays: Iterable[object] = ()) -> str:
    """Where a computation on `arrays` runs: "cpu", "cuda" or another of JAX's platforms."""
    if concrete := [x for x in arrays if is_concrete(x)]:
        device = next(iter(concrete[0].devices()))
    else:
        device = config_value("jax_default_device")
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
    # `device.platform` is "gpu" for AMD's cards too.
    return "cuda" if "cuda" in device.client.platform_version else device.platform


def threefry(*words: jax.Array) -> Sequence[jax.Array]:
    """Threefry-2x32 of two key words and two counter words, all uint32."""
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*words))


# Primitives


class Target(NamedTuple):
    """What a program is lowered for. The platform is "cpu", "cuda" or "other"."""

    platform: str
    is_export: bool
    is_partitioned: bool


def define_primitive(
    name: str,
    *,
    eager: Callable[..., Any],
    abstract_eval: Callable[..., Any],
    batch: Callable[..., Any],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any] | None = None,
    lower: Callable[..., Any],
    keeps_varying_axes: bool = False,
) -> Primitive:
    """A primitive with a list of results.

    `batch(operands, dims, **params)` is called only if an operand is mapped.
    `lower(target, in_avals, out_avals, **params)` returns a JAX function of the operands. Unless
    `keeps_varying_axes`, that function's operands vary over no manual axis: only derivatives need
    to know, and custom calls do not track it.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(eager)
    primitive.def_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose

    def batching_rule(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        return batch(operands, dims, **params)

    def lowering_rule(platform: str, ctx: Any, *values: Any, **params: Any) -> Any:
        module = ctx.module_context
        target = Target(platform, module.lowering_parameters.for_export, _is_partitioned(module))
        function = lower(target, ctx.avals_in, ctx.avals_out, **params)
        if not keeps_varying_axes:
            ctx = ctx.replace(avals_in=[_jaxpr.without_varying_axes(aval) for aval in ctx.avals_in])
        return mlir.lower_fun(function, multiple_results=True)(ctx, *values)

    batching.fancy_primitive_batchers[primitive] = batching_rule
    mlir.register_lowering(primitive, functools.partial(lowering_rule, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lowering_rule, platform), platform)
    return primitive


def _is_partitioned(module: Any) -> bool:
    """Inside a `shard_map`, only the mesh axes that are not manual are left to XLA."""
    context = module.axis_context
    if mesh := getattr(context, "mesh", None):
        return any(n > 1 for name, n in mesh.shape.items() if name not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def compile_and_run(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return xla.apply_primitive(primitive, *operands, **params)


def is_zero(tangent: object) -> bool:
    """Whether a tangent or cotangent is a symbolic zero."""
    return isinstance(tangent, Zero)


def zero_tangent(x: jax.Array) -> Zero:
    return Zero(jax.typeof(x).to_tangent_aval())


def zeros_of(aval: ShapedArray) -> jax.Array:
    """Zeros with the sharding and the varying axes of `aval`."""
    return ad.instantiate_zeros(Zero(aval))


def instantiated(tangent: Any) -> jax.Array:
    """An array, also for a symbolic zero."""
    return ad.instantiate_zeros(tangent)


def is_linear(operand: object) -> bool:
    """Whether a transpose rule is asked for this operand's cotangent."""
    return ad.is_undefined_primal(operand)


def aval_of(operand: Any) -> ShapedArray:
    """The type of any operand of a transpose rule."""
    return operand.aval if is_linear(operand) else jax.typeof(operand)


# Abstract values and sharding


def result_aval(
    like: ShapedArray, shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding
) -> ShapedArray:
    """A type that varies over the same manual axes as `like`."""
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def with_weak_type(x: jax.Array, is_weak: bool) -> jax.Array:
    """`x`, made weakly typed if `is_weak`, so that it promotes as a Python number does."""
    if not is_weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The manual mesh axes over which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


# The function for one device's shards, with the specs of its operands and of its results.
Partition = tuple[Callable[..., list[jax.Array]], Sequence[PartitionSpec], Sequence[PartitionSpec]]


def call_partitioned(
    function: Callable[..., list[jax.Array]],
    operands: Sequence[jax.Array],
    mesh: AbstractMesh,
    *,
    partition: Callable[[Mesh | AbstractMesh, list[PartitionSpec], list[PartitionSpec]], Partition],
    sharding_rule: str,
    cache_key: str,
) -> list[jax.Array]:
    """Calls `function` through `custom_partitioning`, also where some of `mesh` is manual.

    `partition` gets the mesh of the Auto axes, and the specs that XLA gave the operands and the
    results. The persistent compilation cache can be told to ignore that callback, so `cache_key` is
    added to the program to tell different calls apart.
    """

    def callback(found: Mesh, types: Sequence[Any], result_types: Sequence[Any]) -> tuple[Any, ...]:
        whole: Mesh | AbstractMesh = found
        auto, specs = (
            whole,
            [
                [getattr(x.sharding, "spec", PartitionSpec()) for x in side]
                for side in (types, result_types)
            ],
        )
        if mesh.manual_axes:
            # XLA's shardings then count only the devices along the Auto axes, but collectives all.
            whole = AbstractMesh(mesh.axis_sizes, mesh.axis_names)
            auto = AbstractMesh(tuple(mesh.shape[name] for name in mesh.auto_axes), mesh.auto_axes)
            specs = [[_decoded_spec(x, auto) for x in side] for side in (types, result_types)]
        # If the devices have no named axes, the specs are empty, and each computes everything.
        on_shard, operand_specs, result_specs = partition(auto, *specs)

        def run(*shards: jax.Array) -> list[jax.Array]:
            """It is traced under the caller's mesh, but must have no shardings."""
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return on_shard(*shards)

        results = [NamedSharding(auto, spec) for spec in result_specs]
        return whole, run, results, tuple(NamedSharding(auto, spec) for spec in operand_specs)

    # The jit holds the constants of `ensure_compile_time_eval`, which custom_partitioning refuses.
    partitioned = custom_partitioning(jax.jit(function))
    partitioned.def_partition(
        callback, sharding_rule=sharding_rule, decode_shardings=not mesh.manual_axes
    )
    with set_xla_metadata(jaxkern=cache_key):
        return partitioned(*operands)


def _decoded_spec(x: Any, mesh: AbstractMesh) -> PartitionSpec:
    """The spec for XLA's own sharding of `x`. Where none is equal, XLA reshards to this one."""
    tiling = x.sharding._to_xla_hlo_sharding(x.ndim) if x.sharding else None
    if tiling is None or not tiling.is_tiled():
        return PartitionSpec()
    devices = list(tiling.tile_assignment_devices())
    steps: list[dict[int, str]] = [{} for _ in x.shape]
    for i, name in enumerate(mesh.axis_names):
        if mesh.shape[name] > 1:  # The tile of the next device along it shows what it splits.
            place = devices.index(math.prod(mesh.axis_sizes[i + 1 :]))
            tile = np.unravel_index(place, tiling.tile_assignment_dimensions())
            for axis in np.flatnonzero(tile[: x.ndim])[:1]:
                steps[axis][int(tile[axis])] = name
    return PartitionSpec(*(tuple(axes[n] for n in sorted(axes)[::-1]) or None for axes in steps))


class _Unprinted(tuple):
    """JAX searches a tuple for jaxprs, but prints them only if it holds nothing else."""

    def __repr__(self) -> str:
        return "..."


@functools.cache
def devices_hint() -> object:
    """A parameter for any primitive whose lowering uses `call_partitioned`.

    JAX passes the devices to lowering only if the jaxpr holds a `custom_partitioning`.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), jnp.float32))
    return _Unprinted((jaxpr, None))


# Names for checkpoint policies


def row_major(arrays: _T) -> _T:
    """Constrains each of `arrays` to a row-major layout at this point of the program."""
    return jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), arrays)


def tag(arrays: _T, label: str) -> _T:
    """A pytree of arrays, under a name that checkpoint policies and `tag_of` recognise."""
    return checkpoint_name(arrays, label)


# JAX has no transpose for a name, which would keep a linear op's result from being transposed.
ad.primitive_transposes.setdefault(name_p, lambda cotangent, x, *, name: [cotangent])
