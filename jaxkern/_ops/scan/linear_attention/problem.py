"""What both sets of kernels in ffi/ops/scan/linear_attention have in common.

Their arrays start with the axes of groups and items, and have one axis of heads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.scan.linear_attention import plan
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    flattened,
    unsupported,
)
from jaxkern._primitive.op import Check

CHUNK_STEPS = _native.CONSTANTS["linear_attention_chunk_steps"]
_MAX_WIDTH = _native.CONSTANTS["linear_attention_max_width"]
_MAX_CHUNKS = _native.CONSTANTS["max_axis_length"] // 2
_WANTED_TASKS = 1024  # For the gradient's last step. Several for each multiprocessor even it out.

Type = jax.ShapeDtypeStruct


def check_kernels(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    if rejection := templates.check_target(problem, "jaxkern_recurrent_attention_fwd"):
        return rejection
    if max(sizes["d"], sizes["v"]) > _MAX_WIDTH:
        return unsupported(f"keys or values are wider than {_MAX_WIDTH}")
    if sizes["k"] * sizes["g"] * math.ceil(sizes["t"] / CHUNK_STEPS) > _MAX_CHUNKS:
        return unsupported("a sequence is too large")
    return None


@dataclasses.dataclass(frozen=True)
class Operands:
    """One device's operands in the handlers' layout, with the types of what they give.

    Attributes:
      head_weights: `[groups, items, heads]`, a factor on each head's terms of `d_query` and
        `d_key`, or None for 1.
    """

    arrays: Arrays
    batch: tuple[int, int]
    problem: Problem
    scale: float
    head_weights: jax.Array | None = None

    @classmethod
    def of(cls, flat: FlatCall) -> Self:
        sizes = flat.sizes
        steps, heads = sizes["t"], sizes["k"] * sizes["g"]
        rows, state = (steps, heads, sizes["v"]), (heads, sizes["d"], sizes["v"])
        cores: dict[str, tuple[int, ...]] = {"value": rows, "out": rows, "initial": state}
        cores |= {"state": state, "log_decay": (steps, heads, -1), "beta": (steps, heads)}
        arrays = {
            name: x.reshape(*x.shape[:2], *cores.get(name.removeprefix("d_"), x.shape[2:]))
            for name, x in flat.operands.items()
        }
        batch = sizes["groups"], sizes["items"]
        return cls(arrays, batch, flat.problem, flat.problem.options["scale"])

    def with_arrays(self, arrays: Arrays) -> Self:
        return dataclasses.replace(self, arrays=arrays)

    @property
    def is_delta(self) -> bool:
        return "beta" in self.arrays

    @property
    def has_channel_decay(self) -> bool:
        return self.arrays["log_decay"].shape[-1] > 1

    @property
    def steps(self) -> int:
        return self.arrays["key"].shape[2]

    @property
    def chunks(self) -> int:
        return math.ceil(self.steps / CHUNK_STEPS)

    @property
    def key_heads(self) -> int:
        return self.arrays["key"].shape[3]

    @property
    def key_width(self) -> int:
        return self.arrays["key"].shape[4]

    @property
    def heads(self) -> int:
        return self.arrays["value"].shape[3]

    @property
    def value_width(self) -> int:
        return self.arrays["value"].shape[4]

    def narrow(self, *core: int) -> Type:
        return Type((*self.batch, *core), self.arrays["key"].dtype)

    def wide(self, *core: int) -> Type:
        return Type((*self.batch, *core), np.float32)

    def scan_types(self, *names: str) -> dict[str, Type]:
        types = {
            "out": self.narrow(self.steps, self.heads, self.value_width),
            "state": self.wide(self.heads, self.key_width, self.value_width),
            "checkpoints": self.narrow(self.heads, self.chunks, self.value_width, self.key_width),
            "saved_solves": self.narrow(self.heads, self.chunks, CHUNK_STEPS, CHUNK_STEPS),
        }
        return {name: types[name.removeprefix("d_")] for name in names}

    def gradient_types(self) -> dict[str, Type]:
        """Each part of a group of heads gives its own `d_query` and `d_key`."""
        group_size = self.heads // self.key_heads
        tasks = math.prod(self.batch) * self.chunks * self.key_heads
        divisors = [n for n in range(1, group_size + 1) if group_size % n == 0]
        parts = next((n for n in divisors if n * tasks >= _WANTED_TASKS), group_size)
        if self.has_channel_decay or self.head_weights is not None:
            parts = group_size
        by_key = self.narrow(self.steps, self.key_heads * parts, self.key_width)
        decay_width = self.key_width if self.has_channel_decay else math.ceil(self.key_width / 64)
        types = {"d_query": by_key, "d_key": by_key}
        types["d_log_decay"] = self.wide(self.steps, self.heads, decay_width)
        if self.is_delta:
            types["d_value"] = self.narrow(self.steps, self.heads, self.value_width)
            types["d_beta"] = self.wide(self.steps, self.heads)
        return types

    def call(
        self,
        handler: str,
        more: Mapping[str, jax.Array | None],
        results: Mapping[str, Type],
        aliases: Mapping[str, str] | None = None,
        **options: bool,
    ) -> Arrays:
        """Calls a handler on the keys, the gates and those of `more` that are not None."""
        common = {name: self.arrays.get(name) for name in ("key", "log_decay", "beta")}
        operands = {name: x for name, x in {**common, **more}.items() if x is not None}
        # A handler counts the groups by its operands.
        if max(len(x) for x in operands.values()) < self.batch[0]:
            shape = *self.batch, *operands["log_decay"].shape[2:]
            operands["log_decay"] = jnp.broadcast_to(operands["log_decay"], shape)
        return templates.call_templates(
            self.problem,
            f"jaxkern_{handler}",
            functools.partial(plan.BY_HANDLER[handler], operands, results, **options),
            operands,
            results,
            {"scale": self.scale, **options},
            aliases,
        )

    def cotangent(self) -> jax.Array:
        """That of the output, which is zeros if only the state has one."""
        return self.arrays.get("d_out", jnp.zeros_like(self.arrays["value"]))


Pass = Callable[[Operands], Arrays]


def implementation(run: Pass, check: Check, name: str) -> Implementation:
    return Implementation(flattened(lambda flat: run(Operands.of(flat))), check, name)


@dataclasses.dataclass(frozen=True)
class Scans:
    """The results of the gradient's two scans. Each has "state" and "checkpoints".

    "out" is `e` for the forward scan, which has it only for the delta rule, and `y` in reverse.
    """

    forward: Arrays
    reverse: Arrays

    def operands(self, x: Operands) -> dict[str, jax.Array | None]:
        """What the gradient's last step reads."""
        return {
            "query": x.arrays["query"],
            "d_out": x.cotangent(),
            "errors": self.forward.get("out", x.arrays["value"]),
            "d_updates": self.reverse["out"] if x.is_delta else None,
            "checkpoints": self.forward["checkpoints"],
            "d_checkpoints": self.reverse["checkpoints"],
        }

    def gradients(self, x: Operands, results: Arrays) -> dict[str, jax.Array]:
        """All gradients, given the last step's results."""
        gradients = {"d_value": self.reverse["out"], "d_initial": self.reverse["state"], **results}
        for name in "d_query", "d_key":
            parts = results[name]
            if x.head_weights is not None:
                parts = parts * x.head_weights[:, :, None, :, None]
            parts = parts.reshape(*x.batch, x.steps, x.key_heads, -1, x.key_width)
            gradients[name] = parts.sum(-2, jnp.float32)
        if not x.has_channel_decay:
            gradients["d_log_decay"] = results["d_log_decay"].sum(-1, keepdims=True)
        return gradients
