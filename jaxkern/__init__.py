"""CUDA kernels for JAX that work under every transform."""

from jaxkern import testing
from jaxkern._measure import benchmark
from jaxkern._ops.cross_entropy import cross_entropy
from jaxkern._ops.norm import layer_norm, rms_norm
from jaxkern._primitive.explain import explain
from jaxkern._primitive.setting import implementation

__version__ = "0.1.0"

__all__ = [
    "benchmark",
    "cross_entropy",
    "explain",
    "implementation",
    "layer_norm",
    "rms_norm",
    "testing",
]
