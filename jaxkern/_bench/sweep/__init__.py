"""Random, ordinary calls of every op, which show the cliffs between the bench's fixed rows."""

import random

from jaxkern._bench.sweep import (
    attention,
    cluster,
    experts,
    linear,
    loss,
    norm,
    quantized,
    sampling,
    scan,
    solve,
    sparse,
)
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Workload

_FAMILIES = (
    norm,
    loss,
    sampling,
    scan,
    attention,
    linear,
    experts,
    quantized,
    sparse,
    cluster,
    solve,
)
DRAWS = [draw for family in _FAMILIES for draw in family.DRAWS]


def workloads(count: int, seed: int, on_gpu: bool) -> list[Workload]:
    """The ops take turns. A call depends on its number and the seed, and not on `count`."""
    turns = random.Random(seed).sample(DRAWS, len(DRAWS))
    rows = []
    for number in range(count):
        draw = Draw(f"{seed} {number}", on_gpu)
        rows.append(turns[number % len(turns)](draw).workload(with_gradients=draw.chance(0.5)))
    return rows
