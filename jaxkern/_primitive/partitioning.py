"""Decides which mesh axes split which axes of a call's arrays.

As in Shardy, each array axis is given a *factor*: its batch position, or the name of its core
size. Mesh axes are assigned to factors, so arrays that have a factor are all split alike.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Self

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import Call
from jaxkern._primitive.signature import Slot

Factors = tuple[str | None, ...]  # One for each axis of an array. None is a broadcast axis.
Assignment = Mapping[str, tuple[str, ...]]  # The mesh axes that split each factor.


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def size_factor(size: str) -> str:
    return f"size_{size}"


def partition_spec(factors: Factors, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assignment.get(factor or "") or None for factor in factors))


@dataclasses.dataclass(frozen=True)
class FactorLayout:
    """The factors of a call's operands and results.

    Attributes:
      sizes: the length of each factor.
      splittable: the factors that devices may split.
      stationary: the factors whose sharding is always kept.
      large_parameters: the positions of the parameters that are larger than the first operand.
      sums: for each result, whether devices combine their parts of it by a sum.
    """

    operands: list[Factors]
    results: list[Factors]
    sizes: dict[str, int]
    splittable: list[str]
    stationary: list[str]
    large_parameters: list[int]
    sums: list[bool]

    @classmethod
    def of(cls, call: Call, operands: Sequence[Shaped]) -> Self:
        batch = {f"batch{i}": size for i, size in enumerate(call.batch_shape(operands))}

        def factors(slot: Slot, shape: Sequence[int]) -> Factors:
            leading = [
                factor if size == batch[factor] != 1 else None
                for factor, size in zip(batch, shape, strict=False)
            ]
            return (*leading, *map(size_factor, slot.core))

        result_shapes = call.result_shapes(operands)
        is_static = all(isinstance(x.size, int) for x in operands)
        return cls(
            [factors(slot, x.shape) for slot, x in zip(call.operands, operands, strict=True)],
            [factors(r.slot, shape) for r, shape in zip(call.results, result_shapes, strict=True)],
            batch | {size_factor(name): size for name, size in call.sizes(operands).items()},
            [*batch, *map(size_factor, sorted(call.op.signature.splittable))],
            [*map(size_factor, sorted(call.op.signature.stationary))],
            [
                i
                for i, slot in enumerate(call.inputs)
                if slot.is_parameter and is_static and operands[i].size > operands[0].size
            ],
            [result.slot.reduction == "sum" for result in call.results],
        )

    def plan(self, specs: Sequence[PartitionSpec], mesh: Mesh | AbstractMesh) -> Assignment:
        """The assignment to run with. Where operands compete for a mesh axis, the smaller moves."""
        kept: dict[str, tuple[str, ...]] = {}
        for factors, spec in zip(self.operands, specs, strict=True):
            for factor, entry in zip(factors, spec, strict=False):
                if factor in self.stationary and entry and not kept:
                    kept[factor] = mesh_axes(entry)
        for i in self.large_parameters:
            for factor, entry in zip(self.operands[i], specs[i], strict=False):
                if factor in self.splittable and entry and not kept:
                    kept[factor] = mesh_axes(entry)
        return self.legalize(self.infer(specs, kept), mesh)

    def infer(self, specs: Sequence[PartitionSpec], fixed: Assignment | None = None) -> Assignment:
        """How the operands are sharded now. Where they disagree, the earlier one decides."""
        assignment = dict(fixed or {})
        for factors, spec in zip(self.operands, specs, strict=True):
            for factor, entry in zip(factors, spec, strict=False):
                if not factor or assignment.get(factor):
                    continue
                # A parameter's own sharding says nothing about how the work is split.
                if factor in self.splittable or factor not in assignment:
                    taken = list(itertools.chain(*assignment.values()))
                    assignment[factor] = tuple(a for a in mesh_axes(entry) if a not in taken)
        return assignment

    def legalize(self, inferred: Assignment, mesh: Mesh | AbstractMesh) -> Assignment:
        """An assignment that a kernel can run: only splittable factors, in equal shards.

        A mesh axis that does not fit moves to a factor that it does divide. That costs an
        all-to-all, where a gather would give every device all of the data and all of the work.
        """
        assignment: dict[str, tuple[str, ...]] = dict.fromkeys(self.splittable, ())

        def fits(axis: str, factor: str) -> bool:
            if factor not in assignment:
                return False
            shards = math.prod(mesh.shape[name] for name in (*assignment[factor], axis))
            return self.sizes[factor] % shards == 0

        displaced = []
        for factor, axes in inferred.items():
            for axis in axes:
                if fits(axis, factor):
                    assignment[factor] += (axis,)
                else:
                    displaced.append(axis)
        for axis in displaced:
            if target := next((f for f in self.splittable if fits(axis, f)), None):
                assignment[target] += (axis,)
        return assignment

    def operand_specs(self, assignment: Assignment) -> tuple[PartitionSpec, ...]:
        return tuple(partition_spec(factors, assignment) for factors in self.operands)

    def result_specs(self, assignment: Assignment) -> list[PartitionSpec]:
        return [partition_spec(factors, assignment) for factors in self.results]

    def lacking_axes(self, assignment: Assignment, result: int) -> tuple[str, ...]:
        """The mesh axes over which the devices each have only a part of that result's value."""
        lacking = (axes for name, axes in assignment.items() if name not in self.results[result])
        return tuple(itertools.chain(*lacking))

    def reduced_specs(
        self, assignment: Assignment, wanted: Sequence[PartitionSpec], mesh: Mesh | AbstractMesh
    ) -> list[PartitionSpec]:
        """`result_specs`, and any `wanted` mesh axis that a sum can scatter its result over."""
        specs = []
        for i, factors in enumerate(self.results):
            own = {factor: assignment.get(factor, ()) for factor in factors if factor}
            lacking = self.lacking_axes(assignment, i) if self.sums[i] else ()
            for factor, entry in zip(factors, wanted[i], strict=False):
                if factor is None or factor not in self.sizes:  # Its size is fixed.
                    continue
                axes = (*own[factor], *(axis for axis in mesh_axes(entry) if axis in lacking))
                if self.sizes[factor] % math.prod(mesh.shape[axis] for axis in axes) == 0:
                    own[factor] = axes
            specs.append(partition_spec(factors, own))
        return specs

    def shardy_rule(self) -> str:
        """The layout in Shardy's notation, where each broadcast axis needs its own name."""
        fresh_names = (f"one{i}" for i in itertools.count())

        def side(arrays: Sequence[Factors]) -> str:
            return ", ".join(
                " ".join(factor or next(fresh_names) for factor in factors) for factors in arrays
            )

        return f"{side(self.operands)} -> {side(self.results)}"
