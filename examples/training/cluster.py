"""The processes and devices that train together."""

import argparse
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def add_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument_group("several devices and machines").add_argument
    option(
        "--parameter-shards", type=int, default=1, metavar="N", help="divide the parameters N ways"
    )
    option(
        "--distributed", action="store_true", help="join the processes that Slurm or MPI started"
    )
    option("--coordinator", metavar="HOST:PORT", help="or those that meet at process 0's address")
    option("--processes", type=int, help="with --coordinator")
    option("--process-id", type=int, help="with --coordinator, from 0")


def join(args: argparse.Namespace) -> Mesh:
    """Call it before anything else uses JAX. Sequences are sharded over both mesh axes."""
    manual = args.coordinator, args.processes, args.process_id
    if None in manual and manual != (None, None, None):
        raise ValueError("--coordinator, --processes and --process-id go together")
    if args.coordinator and not 0 <= args.process_id < args.processes:
        raise ValueError(f"--process-id must be from 0 to {args.processes - 1}")
    if args.distributed or args.coordinator:
        jax.distributed.initialize(*manual)
    devices, shards = jax.devices(), args.parameter_shards
    if shards < 1 or len(devices) % shards:
        raise ValueError(f"--parameter-shards must divide the {len(devices)} devices, got {shards}")
    grid = np.array(devices).reshape(-1, shards)
    return Mesh(grid, ("data", "parameters"), axis_types=(AxisType.Auto,) * 2)


def place(tree: Any, mesh: Mesh) -> Any:
    """Shards each array, which every process has in full, along its longest divisible axis."""

    def shard(x: jax.Array) -> jax.Array:
        divisible = [
            axis for axis, size in enumerate(x.shape) if size % mesh.shape["parameters"] == 0
        ]
        axis = max(divisible, key=x.shape.__getitem__, default=None)
        spec = PartitionSpec(*("parameters" if i == axis else None for i in range(x.ndim)))
        return jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, spec), np.asarray(x).__getitem__
        )

    return jax.tree.map(shard, tree)


def gathered(tree: Any, mesh: Mesh) -> Any:
    """Tells XLA to move the parameters to the data, and not the data to the parameters."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def local_copy(tree: Any, mesh: Mesh) -> Any:
    whole = jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))(tree)
    return jax.tree.map(lambda x: jax.numpy.asarray(np.asarray(x.addressable_data(0))), whole)
