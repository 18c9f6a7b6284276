"""Runs a call on each device's share of the batch, on any kind of mesh.

Left alone, XLA gathers every operand of a custom call. Here each array axis is given a *factor*
(its batch position or its size's name), mesh axes are assigned to factors, and a result is summed
over the mesh axes of the factors that it lacks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from jaxkern._primitive import plain
from jaxkern._primitive.op import Call, OnDevice, Rule
from jaxkern._primitive.signature import Slot

Factors = tuple[str | None, ...]  # One for each axis of an array; None is a broadcast axis.
Assignment = Mapping[str, tuple[str, ...]]  # The mesh axes that divide each factor.


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _spec(factors: Factors, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assignment.get(factor or "") or None for factor in factors))


@dataclasses.dataclass(frozen=True)
class _Layout:
    operands: list[Factors]
    results: list[Factors]
    sizes: dict[str, int]
    divisible: list[str]  # The factors that devices may divide.

    @classmethod
    def of(cls, call: Call, operands: Sequence[Any]) -> "_Layout":
        batch = {f"batch{i}": size for i, size in enumerate(call.batch_shape(operands))}

        def factors(slot: Slot, shape: Sequence[int]) -> Factors:
            leading = (
                f if size == batch[f] != 1 else None for f, size in zip(batch, shape, strict=False)
            )
            return (*leading, *(f"size_{axis}" for axis in slot.core))

        splittable = sorted(call.op.signature.splittable)
        shapes = call.result_shapes(operands)
        return cls(
            [factors(slot, x.shape) for slot, x in zip(call.operands, operands, strict=True)],
            [factors(r.slot, shape) for r, shape in zip(call.results, shapes, strict=True)],
            batch | {f"size_{axis}": size for axis, size in call.sizes(operands).items()},
            [*batch, *(f"size_{axis}" for axis in splittable)],
        )

    def found(self, specs: Sequence[PartitionSpec]) -> Assignment:
        """How the operands are sharded. Where they disagree, the earlier one decides."""
        assignment: dict[str, tuple[str, ...]] = {}
        for factors, spec in zip(self.operands, specs, strict=True):
            for factor, entry in zip(factors, spec, strict=False):
                if factor and not assignment.get(factor):
                    taken = sum(assignment.values(), ())
                    axes = tuple(axis for axis in _mesh_axes(entry) if axis not in taken)
                    # A parameter's own sharding says nothing of how the work is divided.
                    if factor in self.divisible or factor not in assignment:
                        assignment[factor] = axes
        return assignment

    def feasible(self, found: Assignment, mesh: Any) -> Assignment:
        """What a kernel can run: whole rows and equal shares.

        A mesh axis that is in the way moves to a factor that it does divide. That costs an
        all-to-all, where gathering would cost every device all of the data and the work.
        """
        assignment: dict[str, tuple[str, ...]] = dict.fromkeys(self.divisible, ())

        def place(axis: str, factor: str) -> bool:
            if factor not in assignment:
                return False
            axes = (*assignment[factor], axis)
            if self.sizes[factor] % math.prod(mesh.shape[a] for a in axes):
                return False
            assignment[factor] = axes
            return True

        displaced = [a for factor, axes in found.items() for a in axes if not place(a, factor)]
        for axis in displaced:
            any(place(axis, factor) for factor in self.divisible)
        return assignment

    def rule(self) -> str:
        """The layout in Shardy's notation, where an axis of size 1 needs a name of its own."""
        fresh = (f"one{i}" for i in range(2**31))
        operands, results = (
            ", ".join(" ".join(f or next(fresh) for f in factors) for factors in arrays)
            for arrays in (self.operands, self.results)
        )
        return f"{operands} -> {results}"


def _typed_assignment(layout: _Layout, avals: Sequence[Any]) -> tuple[Any, Assignment]:
    """The mesh and the assignment that the operands' types state."""
    meshes = [aval.sharding.mesh for aval in avals]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return mesh, layout.found([aval.sharding.spec for aval in avals])


def result_shardings(call: Call, avals: Sequence[Any]) -> list[NamedSharding]:
    layout = _Layout.of(call, avals)
    mesh, assignment = _typed_assignment(layout, avals)
    return [NamedSharding(mesh, _spec(factors, assignment)) for factors in layout.results]


def _reshard(x: jax.Array, mesh: Any, spec: PartitionSpec) -> jax.Array:
    if not mesh.explicit_axes or jax.typeof(x).sharding.spec == spec:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def conform(x: jax.Array, aval: Any) -> jax.Array:
    """`x` with the shape and the sharding of `aval`."""
    if x.shape != aval.shape:
        x = jnp.broadcast_to(x, aval.shape)
    return _reshard(x, aval.sharding.mesh, aval.sharding.spec)


def align(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The operands, varying over the same manual axes.

    Without the cast, a replicated weight's gradient would lack its sum over devices.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    lacking = [tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own]
    return [
        lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, lacking, strict=True)
    ]


def in_plain_jax(
    call: Call, operands: Sequence[jax.Array], rule: Rule | None = None
) -> list[jax.Array]:
    """The results of `call` from `rule` or the definition, which need whole items."""
    avals = [jax.typeof(x) for x in operands]
    layout = _Layout.of(call, avals)
    mesh, found = _typed_assignment(layout, avals)
    assignment = layout.feasible(found, mesh)
    placed = [
        _reshard(x, mesh, _spec(factors, assignment))
        for x, factors in zip(operands, layout.operands, strict=True)
    ]
    return [
        _reshard(y, mesh, _spec(factors, found))
        for y, factors in zip(plain.evaluate(call, *placed, rule=rule), layout.results, strict=True)
    ]


def unsharded_along(x: jax.Array, axis: int) -> NamedSharding | None:
    """The sharding that leaves `axis` whole, if an Explicit mesh axis divides it."""
    placed = jax.typeof(x).sharding
    spec = list(placed.spec)
    if spec[axis] is None:
        return None
    spec[axis] = None
    return NamedSharding(placed.mesh, PartitionSpec(*spec))


def inferring(function: Callable[..., Any], spec: Sequence[Any]) -> Callable[..., Any]:
    """`function`, with XLA left to shard its insides on an Explicit mesh. Its results get `spec`.

    JAX cannot tell how a gather or a scatter is sharded.
    """

    def inferred(*args: Any) -> Any:
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args)
        placed = NamedSharding(mesh, PartitionSpec(*spec))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=placed)(
                *args
            )

    return inferred


def shards_along(x: jax.Array, axis: int) -> int:
    """How many shares the Explicit mesh axes divide `axis` into."""
    placed = jax.typeof(x).sharding
    return math.prod(placed.mesh.shape[name] for name in _mesh_axes(placed.spec[axis]))


def would_gather(operands: Sequence[jax.Array]) -> str | None:
    """Why a kernel would need its operands gathered, if it would.

    `custom_partitioning` cannot be nested in `shard_map`, so a mesh may need only one of them.
    """
    for mesh in (jax.typeof(x).sharding.mesh for x in operands):
        if (mesh.explicit_axes or mesh.manual_axes) and any(
            mesh.shape[a] > 1 for a in mesh.auto_axes
        ):
            return "the mesh mixes Auto axes with Explicit or manual ones"
    return None


def _on_shard(
    call: Call, on_device: OnDevice, layout: _Layout, assignment: Assignment, *operands: jax.Array
) -> list[jax.Array]:
    results = []
    split = {size: assignment.get(f"size_{size}", ()) for size in call.op.signature.splittable}
    sums = plain.sum_batch(call, on_device(split, *operands))
    for result, factors, x in zip(call.results, layout.results, sums, strict=True):
        lacking = sum((axes for f, axes in assignment.items() if f not in factors), ())
        results.append((lax.psum(x, lacking) if lacking else x).astype(result.dtype))
    return results


def partitioned(call: Call, on_device: OnDevice, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The results of `call`, from running `on_device` on each device's share."""
    avals = [jax.typeof(x) for x in operands]
    layout = _Layout.of(call, avals)
    mesh, found = _typed_assignment(layout, avals)
    if mesh.explicit_axes:
        return _explicit(call, on_device, layout, mesh, layout.feasible(found, mesh), operands)
    if mesh.manual_axes:
        return _on_shard(call, on_device, layout, {}, *operands)
    return _automatic(call, on_device, layout, operands)


def _explicit(
    call: Call,
    on_device: OnDevice,
    layout: _Layout,
    mesh: Any,
    assignment: Assignment,
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    in_specs = tuple(_spec(factors, assignment) for factors in layout.operands)
    return jax.shard_map(
        functools.partial(_on_shard, call, on_device, layout, assignment),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[_spec(factors, assignment) for factors in layout.results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(*(_reshard(x, mesh, spec) for x, spec in zip(operands, in_specs, strict=True)))


def _automatic(
    call: Call, on_device: OnDevice, layout: _Layout, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    def partition(mesh: Any, placed: Sequence[Any], placed_results: Any) -> tuple[Any, ...]:
        if mesh.empty:  # Devices without named axes: each computes everything.
            everywhere = NamedSharding(mesh, PartitionSpec())
            return mesh, whole, [everywhere] * len(call.results), (everywhere,) * len(placed)
        assignment = layout.feasible(layout.found([x.sharding.spec for x in placed]), mesh)
        return (
            mesh,
            functools.partial(_on_shard, call, on_device, layout, assignment),
            [NamedSharding(mesh, _spec(factors, assignment)) for factors in layout.results],
            tuple(NamedSharding(mesh, _spec(factors, assignment)) for factors in layout.operands),
        )

    def whole(*operands: jax.Array) -> list[jax.Array]:
        return _on_shard(call, on_device, layout, {}, *operands)

    function = custom_partitioning(whole)
    function.def_partition(partition, sharding_rule=layout.rule())
    # The persistent compilation cache can be told to ignore the callback, and must then still
    # tell calls apart.
    with set_xla_metadata(jaxkern=call.fingerprint):
        return function(*operands)


class _Unprinted(tuple):
    """JAX looks for jaxprs in a tuple, but prints them only if it holds nothing else."""

    def __repr__(self) -> str:
        return "..."


@functools.cache
def devices_hint() -> Any:
    """A jaxpr with a `custom_partitioning`. JAX hands devices to lowering only if it sees one."""
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), jnp.float32))
    return _Unprinted((jaxpr, None))
