"""gemma: top-p sampling, which sorts the whole vocabulary."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxkern._accelerate.adapters import trials
from jaxkern._accelerate.findings import Mismatch
from jaxkern._accelerate.standing_in import Adapter, Normal
from jaxkern._ops.sampling.sample import sample

_MODULE = "gemma.gm.text._sampling"


def _next_tokens(self: Any, logits: jax.Array, rng: jax.Array) -> jax.Array:
    if not (self.temperature > 0 and 0 <= self.p < 1):
        raise Mismatch("it does not filter, or its temperature is not positive")
    return sample(rng, logits, temperature=self.temperature, top_p=self.p).astype(int)


def _try_next_tokens(function: Callable[..., Any], normal: Normal) -> Any:
    method = sys.modules[_MODULE].TopPSampling(p=0.55, temperature=0.5)
    return trials.kept_tokens(lambda logits, key: function(method, logits, key))


ADAPTERS = [
    Adapter(
        "sampling",
        "sample",
        _MODULE,
        "TopPSampling.get_next_tokens",
        _next_tokens,
        _try_next_tokens,
    )
]
