"""The patterns, by the primitive at which each one starts to look."""

from jaxkern._accelerate.findings import Pattern
from jaxkern._accelerate.patterns import (
    activation,
    cudnn,
    experts,
    layer,
    linear,
    norm,
    primitives,
    softmax,
)

PATTERNS: dict[str, list[Pattern]] = {
    "dot_general": [
        softmax.match,
        experts.match,
        linear.match,
        layer.kept_from_fp8,
        activation.match_halves,
    ],
    "custom_vjp_call": [cudnn.match],
    "rsqrt": [norm.match],
    "sqrt": [norm.match],
    "ragged_dot_general": [primitives.match_ragged_dot],
    "top_k": [primitives.match_top_k],
    **{name: [activation.match] for name in activation.FUNCTIONS},
}
