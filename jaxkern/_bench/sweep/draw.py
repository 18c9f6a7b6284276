"""The random choices that make one call: sizes, dtypes and options."""

import math
import random
from typing import TypeVar

from jax.typing import DTypeLike

from jaxkern._bench.workload import bf16, f16, f32, f64

_T = TypeVar("_T")


class Draw:
    """A source of choices.

    Attributes:
      elements: the most that one array may have, in plain JAX's version too.
      multiplications: the most that the matmuls of a value may take.
    """

    def __init__(self, seed: str, on_gpu: bool) -> None:
        self._random = random.Random(seed)
        self.on_gpu = on_gpu
        self.elements, self.multiplications = (2**28, 2**39) if on_gpu else (2**23, 2**31)

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def one_of(self, *choices: _T) -> _T:
        return self._random.choice(choices)

    def some(self, **choices: _T) -> dict[str, _T]:
        """Each of `choices`, one time in four."""
        return {name: value for name, value in choices.items() if self.chance(0.25)}

    def dtype(self) -> DTypeLike:
        weights = (9, 7, 3, 1) if self.on_gpu else (4, 13, 1, 2)
        return self._random.choices((bf16, f32, f16, f64), weights)[0]

    def width(self, *of_real_models: int, most: float = math.inf) -> int:
        """One of the given widths, or one time in four any number in their range."""
        fitting = [width for width in of_real_models if width <= most] or [max(1, int(most))]
        if self.chance(0.25):
            return self._log_uniform(min(fitting), max(fitting))
        return self.one_of(*fitting)

    def count(self, most: float, least: int = 1) -> int:
        """A number of rows, sequences or steps: a handful, or within a factor of 256 of `most`."""
        most = max(least, most)
        if self.chance(0.15):
            return self._log_uniform(least, min(most, 8 * least))
        count = self._log_uniform(max(least, most / 256), most)
        return max(least, 2 ** int(math.log2(count))) if self.chance(0.6) else count

    def batch_and_steps(self, tokens: float, longest: float = 32768) -> tuple[int, int]:
        """Sequences of at most `tokens` in all. One time in seven, this is a step of decoding."""
        if self.chance(1 / 7):
            return self.count(min(256, tokens / 32)), 1
        steps = self.width(32, 128, 512, 1024, 2048, 4096, 8192, 32768, most=min(tokens, longest))
        return self.count(min(256, tokens / steps)), steps

    def _log_uniform(self, least: float, most: float) -> int:
        return round(least * (most / least) ** self._random.random())
