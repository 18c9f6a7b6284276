"""Trains GraphSAGE to classify the nodes of a graph that it generates, or of your own.

Files are .npy or text in columns. Nodes count from 0, in the order of the features' rows.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import files
import jax
import jax.numpy as jnp
import numpy as np
import optax
from progress import progress, report
from timing import ON_GPU, print_times

import jaxkern as jk

WIDTH = 128
OPTIMIZER = optax.adam(1e-2)
Data = tuple[np.ndarray, np.ndarray, np.ndarray]  # Edges, features and labels.


def communities(nodes: int, classes: int = 8, degree: int = 8) -> Data:
    """Most edges stay within a class, and a node's own features say little of it."""
    rng, labels = np.random.default_rng(0), np.arange(nodes) % classes
    senders, others = rng.integers(nodes // classes * classes, size=(2, degree * nodes))
    alike = others - labels[others] + labels[senders]
    receivers = np.where(rng.random(len(senders)) < 0.7, alike, others)
    features = 0.2 * rng.normal(size=(classes, 32))[labels] + rng.normal(size=(nodes, 32))
    return np.stack([senders, receivers], 1), features, labels


def read(
    edge_path: Path, feature_path: Path, label_path: Path, saved_as: files.TableFormat
) -> Data:
    # Edges are two columns of whole numbers, so a comma in them is no decimal mark.
    edges = files.read_table(edge_path, dataclasses.replace(saved_as, decimal="."))
    features, labels = (files.read_table(path, saved_as) for path in (feature_path, label_path))
    nodes = len(features)
    if edges.shape[1] != 2:
        raise ValueError(f"{edge_path} must have 2 columns, got {edges.shape[1]}")
    if (is_wrong := (edges % 1 != 0) | (edges < 0) | (edges >= nodes)).any():
        raise ValueError(
            f"{edge_path} has the node {edges[is_wrong][0]:g}, not one of 0 to {nodes - 1}"
        )
    if labels.shape != (nodes, 1) or (labels % 1 != 0).any():
        raise ValueError(f"{label_path} must have one whole number for each of the {nodes} nodes")
    is_known = labels[:, 0] >= 0
    if is_known.sum() < 5:
        raise ValueError(f"{label_path} must have 5 or more labels that are not negative")
    classes = np.full(nodes, -1)
    classes[is_known] = np.unique(labels[is_known], return_inverse=True)[1].ravel()
    return edges.astype(int), features, classes


def by_graph(graph: jk.Graph, x: jax.Array) -> jax.Array:
    return jk.aggregate(graph, x, reduce="mean")


def by_scatter(edges: Any, x: jax.Array) -> jax.Array:
    senders, receivers, degrees = edges
    return jax.ops.segment_sum(x[senders], receivers, len(x), indices_are_sorted=True) / degrees


def logits_of(params: Any, mean_of_neighbours: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    for own, others in params["layers"]:
        x = jax.nn.relu(x @ own + mean_of_neighbours(x) @ others)
    return x @ params["head"]


def update(aggregate: Callable[..., jax.Array], state: Any, graph: Any, x: Any, labels: Any) -> Any:
    def loss_of(params: Any) -> jax.Array:
        logits = logits_of(params, functools.partial(aggregate, graph), x)
        return jk.cross_entropy(logits, labels, reduction="mean", ignore_index=-1)

    loss, gradients = jax.value_and_grad(loss_of)(state[0])
    updates, moments = OPTIMIZER.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), moments), loss


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--edges", type=Path, metavar="FILE", help="two nodes a row; they link both ways"
    )
    parser.add_argument("--features", type=Path, metavar="FILE", help="a row for each node")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="a class for each node, or -1")
    files.TableFormat.add_options(parser)
    parser.add_argument("--nodes", type=int, default=2**20 if ON_GPU else 2**13, help="to generate")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)
    paths = args.edges, args.features, args.labels
    if any(paths) and not all(paths):
        parser.error("--edges, --features and --labels go together")
    if args.nodes < 8 or args.steps < 1:
        parser.error("--nodes must be 8 or more, and --steps 1 or more")
    try:
        edges, features, labels = (
            read(*paths, files.TableFormat.of(args)) if args.edges else communities(args.nodes)
        )
    except ValueError as error:
        parser.error(str(error))

    rng, (senders, receivers) = np.random.default_rng(1), np.vstack([edges, edges[:, ::-1]]).T
    graph = jk.Graph.from_edges(senders, receivers, len(features))
    spread = features.std(0)
    x = jnp.asarray((features - features.mean(0)) / np.where(spread > 0, spread, 1))
    held_out = rng.permutation(np.flatnonzero(labels >= 0))[::5]
    seen = jnp.asarray(labels).at[held_out].set(-1)
    print(f"{graph}, {x.shape[1]} features, {labels.max() + 1} classes")

    def weight(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, shape[-2] ** -0.5, shape))

    layers = [tuple(weight(2, width, WIDTH)) for width in (x.shape[1], WIDTH)]
    params = {"layers": layers, "head": weight(WIDTH, labels.max() + 1)}
    state, step = (params, OPTIMIZER.init(params)), jax.jit(functools.partial(update, by_graph))
    for done in progress(range(1, args.steps + 1)):
        state, loss = step(state, graph, x, seen)
        if done % 10 == 0 or done == args.steps:
            predicted = np.asarray(
                logits_of(state[0], functools.partial(by_graph, graph), x).argmax(1)
            )
            accuracy = float(np.mean(predicted[held_out] == labels[held_out]))
            report(f"step {done:4}  loss {loss:.3f}  held-out accuracy {accuracy:.1%}")

    order, degrees = np.argsort(receivers), np.bincount(receivers, minlength=len(x))
    by_receiver = senders[order], receivers[order], np.maximum(degrees, 1.0)[:, None]
    print_times(
        "a training step",
        lambda state, both, *rest: update(by_graph, state, both[0], *rest),
        lambda state, both, *rest: update(by_scatter, state, both[1], *rest),
        *(state, (graph, by_receiver), x, seen),
    )
    return accuracy


if __name__ == "__main__":
    main()
