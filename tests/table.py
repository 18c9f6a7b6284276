"""The table of ops. An entry here puts an op through every transform and every kind of edge case."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import jaxkern as jk


@dataclasses.dataclass(frozen=True)
class Entry:
    """An op with one choice of options. A `core` is whatever sizes one item has.

    Attributes:
      draw: `(rng, batch, core)` to float64 or integer NumPy arguments.
      batched: the arguments that have the batch axes. The other floats are parameters.
      ragged: cores off the tile, with one for each way that the kernels lay out an item.
      empty: cores with nothing to do.
      even: a core whose sizes four devices can divide.
      large: a core of which a few thousand fill a card.
      stress: makes the first argument hard on rounding.
      is_main: whether it gets all tests, or only those that options can affect.
    """

    name: str
    op: Callable
    oracle: Callable
    draw: Callable
    batched: Sequence[int]
    core: Any
    ragged: Sequence[Any]
    empty: Sequence[Any]
    even: Any
    large: Any
    stress: Callable = lambda x: x
    variant: str = ""
    is_main: bool = True

    @property
    def reference(self):
        return partial(self.oracle, jnp)

    def arguments(self, batch=(2, 3), core=None, dtype=jnp.float32, parameter_dtype=None, seed=0):
        drawn = self.draw(np.random.default_rng(seed), batch, self.core if core is None else core)
        dtypes = [dtype if i in self.batched else parameter_dtype or dtype for i in range(len(drawn))]
        return [
            jnp.asarray(np.asarray(x, jnp.dtype(d) if x.dtype.kind in "fc" else np.int32))
            for x, d in zip(drawn, dtypes, strict=True)
        ]

    def with_options(self, variant, *, draw=None, **options):
        return dataclasses.replace(
            self,
            op=partial(self.op, **options),
            oracle=partial(self.oracle, **options),
            draw=draw or self.draw,
            variant=variant,
            is_main=False,
        )


def _rows_and(parameters):
    def draw(rng, batch, n):
        return [rng.normal(0.5, 2, (*batch, n)), *rng.normal(1, 0.5, (parameters, n))]

    return draw


def _logits_and_labels(rng, batch, n):
    labels = rng.integers(n, size=batch)
    labels.flat[:1], labels.flat[1:2], labels.flat[4::7] = 0, n - 1, -100
    return [rng.normal(0, 2, (*batch, n)), labels]


# Part of a warp, a warp, a block, the widest held in registers, and streamed; packed or not.
_WIDTHS = [1, 8, 31, 128, 769, 1000, 4096, 8191, 16384, 40000, 65537]


def _norm(name, parameters):
    draw, op, oracle = _rows_and(parameters), getattr(jk, name), getattr(oracles, name)
    return Entry(name, op, oracle, draw, [0], 33, _WIDTHS, [0], 40, 1024, lambda x: 1000 + x)


RMS_NORM, LAYER_NORM = _norm("rms_norm", 1), _norm("layer_norm", 2)
CROSS_ENTROPY = Entry(
    "cross_entropy",
    jk.cross_entropy,
    oracles.cross_entropy,
    _logits_and_labels,
    batched=[0, 1],
    core=33,
    ragged=[1, 2, 31, 128, 769, 4096, 50257, 65537],
    empty=[],
    even=40,
    large=1031,
    stress=lambda x: 1e4 + 4 * x,
)

OPS = [
    RMS_NORM,
    RMS_NORM.with_options("bare", draw=_rows_and(0), eps=0.25),
    LAYER_NORM,
    LAYER_NORM.with_options("bare", draw=_rows_and(0), eps=0.25),
    CROSS_ENTROPY,
    CROSS_ENTROPY.with_options("smoothed", label_smoothing=0.2, z_loss=0.01),
    CROSS_ENTROPY.with_options("capped", softcap=3.0, label_smoothing=0.1),
]
MAIN_OPS = [entry for entry in OPS if entry.is_main]


def _label(entry):
    return "-".join(filter(None, (entry.name, entry.variant)))


each_op = pytest.mark.parametrize("entry", OPS, ids=_label)
each_main_op = pytest.mark.parametrize("entry", MAIN_OPS, ids=_label)


def each_core(field):
    cases = [
        pytest.param(entry, core, id=f"{entry.name}-{core}".replace(" ", ""))
        for entry in MAIN_OPS
        for core in getattr(entry, field)
    ]
    return pytest.mark.parametrize(("entry", "core"), cases)
