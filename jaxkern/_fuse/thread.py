"""A jaxpr as a kernel with a thread for each item."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from jaxkern._fuse import control, keys, reductions, scalars, shapes, translate  # noqa: F401
from jaxkern._fuse.code import SMALL, Code, Storage, Unfit, stored_type
from jaxkern._jit import launch
from jaxkern._jit.compiler import Program
from jaxkern._jit.source import File, Source

_NO_SOURCE = Source(File("<fuse>", 1, ""), None, (), ())
_LOADED_AT_ONCE = 32  # Elements of an input. A larger one stays in memory, for L1 to hold.
_MOST_THREADS, _WARP = 128, 32
_FILLS_A_CARD = 2**15  # Items. Fewer are spread over the multiprocessors a warp at a time.


@dataclasses.dataclass(frozen=True)
class Thread:
    """What one thread runs. Its inputs and its small outputs are `[items, elements]`. Its scratch,
    which holds the large outputs too, is `[elements, items]`, so that a warp's accesses coalesce.
    """

    name: str
    text: str
    tables: str
    inputs: Sequence[Storage]
    outputs: Sequence[Storage]
    scratch: Sequence[Storage]

    @classmethod
    def of(cls, name: str, closed: Any) -> "Thread":
        """Raises ValueError if it cannot be translated."""
        code, name = Code(), re.sub(r"\W", "", name, flags=re.ASCII)
        live, _ = partial_eval.dce_jaxpr(
            closed.jaxpr, [True] * len(closed.out_avals), instantiate=True
        )
        inputs = [Storage(code, f"in{i}", x.shape, x.dtype) for i, x in enumerate(closed.in_avals)]
        outputs = []
        try:
            arrays = [storage.read() for storage in inputs]
            arrays = [x.settled() if x.size <= _LOADED_AT_ONCE else x for x in arrays]
            code.most_elements = translate.most_elements(live)
            for i, x in enumerate(translate.inline(code, live, arrays, closed.consts)):
                if x.storage in code.scratch:
                    outputs.append(x.storage)
                    continue
                is_large = x.size > SMALL
                outputs.append(
                    Storage.new(code, x) if is_large else Storage(code, f"out{i}", x.shape, x.dtype)
                )
                with translate.blaming(
                    next((e for e in live.eqns if live.outvars[i] in e.outvars), None)
                ):
                    outputs[-1].write(x)
        except Unfit as unfit:
            raise ValueError(f"fuse: {unfit.place or name}: {unfit}") from None
        return cls(
            name, "\n".join(code.lines), "\n".join(code.tables), inputs, outputs, code.scratch
        )

    @property
    def _results(self) -> list[Storage]:
        return [x for x in self.outputs if x not in self.scratch] + list(self.scratch)

    def plan(self, batches: Sequence[tuple[int, ...]]) -> launch.Launch:
        batch = jnp.broadcast_shapes(*batches)
        extents, strides = launch.collapse(batch, batches)
        items, rank = math.prod(batch), len(extents)
        numbers = [items, *extents, *(stride for own in strides for stride in own)]
        parameters, lines = [], []
        for axis in reversed(range(rank)):
            lines.append(
                f"const long long at{axis} = rest{f' % numbers.at[{1 + axis}]' * (axis > 0)};"
            )
            lines += [f"rest /= numbers.at[{1 + axis}];"] * (axis > 0)
        for i, x in enumerate(self.inputs):
            own = " + ".join(f"at{a} * numbers.at[{1 + rank * (i + 1) + a}]" for a in range(rank))
            parameters.append(f"const {stored_type(x.dtype)}* __restrict__ {x.name}")
            lines.append(f"{x.name} += ({own or 0}) * {math.prod(x.shape)};")
        for x in self._results:
            parameters.append(f"{stored_type(x.dtype)}* __restrict__ {x.name}")
            lines.append(f"{x.name} += item * {1 if x.stride else math.prod(x.shape)};")
        symbol = f"jaxkern_fuse_{self.name}"
        entry = [
            "#include <jaxkern/fusion.h>",
            self.tables,
            f"JAXKERN_ENTRY({_MOST_THREADS}, 1) {symbol}({', '.join(parameters)},",
            f"    const jaxkern::Numbers<{len(numbers)}> numbers) {{",
            "  const long long items = numbers.at[0];",
            "  const long long item = 1ll * blockIdx.x * blockDim.x + threadIdx.x;",
            "  if (item >= items) return;",
            "  long long rest = item;",
            *(f"  {line}" for line in lines),
            self.text,
            "}",
        ]
        program = Program(
            _NO_SOURCE, symbol, "", "\n".join(entry), symbol, len(parameters), len(numbers)
        )
        threads = _MOST_THREADS if items >= _FILLS_A_CARD else _WARP
        return launch.Launch(program, (-(-items // threads), 1, 1), (threads, 1, 1), numbers)

    def run(self, platform: str, check: str, *operands: jax.Array) -> list[jax.Array]:
        batches = [
            x.shape[: x.ndim - len(own.shape)] for x, own in zip(operands, self.inputs, strict=True)
        ]
        batch = jnp.broadcast_shapes(*batches)
        if not (items := math.prod(batch)):
            return [jnp.zeros(batch + x.shape, x.dtype) for x in self.outputs]

        def stored(x: Storage) -> jax.ShapeDtypeStruct:
            size = math.prod(x.shape)
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                return jax.ShapeDtypeStruct((size, items, 2), jnp.uint32)
            return jax.ShapeDtypeStruct((size, items) if x.stride else (items, size), x.dtype)

        found = self.plan(batches)(
            "jaxkern_fuse_fwd",
            launch.compiler_for(platform),
            [(own.name, x) for own, x in zip(self.inputs, operands, strict=True)],
            [(x.name, stored(x)) for x in self._results],
            check=check,
        )
        arrays = dict(zip(self._results, found, strict=True))
        return [
            (arrays[x].T if x.stride else arrays[x]).reshape(batch + x.shape) for x in self.outputs
        ]
