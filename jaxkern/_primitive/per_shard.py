"""Runs a call on each device's shard, on any kind of mesh.

Left alone, XLA gathers every operand of a custom call. Here `shard_map` divides the call over the
Explicit axes, and inside it `custom_partitioning` over the Auto axes. Each result is then reduced
over the mesh axes of the factors that it lacks, by a reduce-scatter if it is to be sharded on them.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxkern._primitive import compat, reference, settings, sharding
from jaxkern._primitive.op import Implementation, Problem
from jaxkern._primitive.partitioning import Assignment, FactorLayout, mesh_axes, size_factor
from jaxkern._primitive.sharded_axis import ShardedAxis
from jaxkern._primitive.signature import accum_dtype


def run_partitioned(
    problem: Problem, implementation: Implementation, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The results of a call, from running `implementation` on each device's shard."""
    call, avals = problem.call, [jax.typeof(x) for x in operands]
    layout = FactorLayout.of(call, avals)
    mesh, _ = sharding.explicit_assignment(layout, avals)
    dtypes = [result.dtype for result in call.results]
    if not mesh.explicit_axes:
        return _run_over_auto_axes(problem, implementation, mesh, {}, dtypes, *operands)

    assignment = layout.plan([aval.sharding.spec for aval in avals], mesh)
    wanted = [x.spec for x in sharding.result_shardings(call, avals)]
    in_specs, out_specs = (
        layout.operand_specs(assignment),
        layout.reduced_specs(assignment, wanted, mesh),
    )

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
        # What is still to be summed is not rounded yet.
        partial_dtypes = [
            accum_dtype(dtype) if layout.lacking_axes(assignment, i) else dtype
            for i, dtype in enumerate(dtypes)
        ]
        own_mesh = jax.sharding.get_abstract_mesh()
        parts = _run_over_auto_axes(
            problem,
            implementation,
            own_mesh,
            assignment,
            partial_dtypes if _has_auto_axes(own_mesh) else None,
            *shards,
        )
        return _reduce(problem, layout, assignment, out_specs, dtypes, parts)

    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(*sharding.reshard_all(operands, mesh, in_specs))


def _has_auto_axes(mesh: AbstractMesh) -> bool:
    """With no mesh in the types, the arrays may still be sharded."""
    return not mesh.manual_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _run_over_auto_axes(
    problem: Problem,
    implementation: Implementation,
    mesh: AbstractMesh,
    outer: Assignment,
    dtypes: Sequence[np.dtype] | None,
    *operands: jax.Array,
) -> list[jax.Array]:
    """The shardings are known only once XLA has propagated them, and calls `partition` back.

    `outer` says how the operands were divided already. With no `dtypes`, nothing is rounded.
    """
    layout = FactorLayout.of(problem.call, operands)

    def on_shard(
        assignment: Assignment, specs: Sequence[PartitionSpec], *shards: jax.Array
    ) -> list[jax.Array]:
        both = {
            name: (*outer.get(name, ()), *assignment.get(name, ())) for name in layout.splittable
        }
        parts = _run_on_shard(problem, implementation, both, shards)
        return _reduce(
            problem, layout, assignment, specs, dtypes or [x.dtype for x in parts], parts
        )

    def partition(
        auto_mesh: Mesh | AbstractMesh,
        given: Sequence[PartitionSpec],
        wanted: Sequence[PartitionSpec],
    ) -> compat.Partition:
        assignment = layout.plan(given, auto_mesh)
        specs = layout.reduced_specs(assignment, wanted, auto_mesh)
        return (
            functools.partial(on_shard, assignment, specs),
            layout.operand_specs(assignment),
            specs,
        )

    whole = functools.partial(on_shard, {}, layout.result_specs({}))
    if not _has_auto_axes(mesh):
        return whole(*operands)
    return compat.call_partitioned(
        whole,
        operands,
        mesh,
        partition=partition,
        sharding_rule=layout.shardy_rule(),
        cache_key=problem.call.fingerprint + (repr(sorted(outer.items())) if outer else ""),
    )


@settings.with_standard_promotion
def _run_on_shard(
    problem: Problem,
    implementation: Implementation,
    assignment: Assignment,
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    call = problem.call
    split = {
        size: ShardedAxis(assignment[size_factor(size)]) for size in call.op.signature.splittable
    }
    if size := next((size for size in call.op.shard_definitions if split[size].is_split), None):
        results = _run_shard_definition(problem, size, split[size], operands)
    else:
        results = implementation.run(problem, split, *operands)
    return reference.sum_over_batch(call, results)


def _run_shard_definition(
    problem: Problem, size: str, axis: ShardedAxis, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    op = problem.call.op
    shard_op = dataclasses.replace(
        op,
        definition=functools.partial(op.shard_definitions[size], axis),
        # The residuals become zeros that nothing reads, but they keep their unsharded shapes.
        derived_sizes=lambda _: op.derived_sizes(problem.sizes),
    )
    shard_call = dataclasses.replace(problem.call, op=shard_op, choice="kernel")
    with settings.choice("kernel"):
        return reference.per_item(shard_call, *operands)


@settings.with_standard_promotion
def _reduce(
    problem: Problem,
    layout: FactorLayout,
    assignment: Assignment,
    specs: Sequence[PartitionSpec],
    dtypes: Sequence[np.dtype],
    parts: Sequence[jax.Array],
) -> list[jax.Array]:
    """Combines the devices' parts of each result, and leaves it sharded by its spec."""
    results = []
    for i, (result, x) in enumerate(zip(problem.call.results, parts, strict=True)):
        lacking = layout.lacking_axes(assignment, i)
        for position, entry in enumerate(specs[i]):
            if axes := tuple(axis for axis in mesh_axes(entry) if axis in lacking):
                x = ShardedAxis(axes).sum_and_scatter(x, position)
                lacking = tuple(axis for axis in lacking if axis not in axes)
        results.append(ShardedAxis(lacking).all_reduce(x, result.slot.reduction).astype(dtypes[i]))
    return results
