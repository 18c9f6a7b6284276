"""CUDA kernels for JAX that work under every transform."""

from jaxkern import testing
from jaxkern._authoring.compiler import CompileError
from jaxkern._authoring.elementwise import elementwise
from jaxkern._authoring.module import Module, cdiv
from jaxkern._fusion.fuse import fuse
from jaxkern._measure import benchmark
from jaxkern._ops.aggregate import aggregate
from jaxkern._ops.attention import dot_product_attention
from jaxkern._ops.causal_conv1d import causal_conv1d
from jaxkern._ops.cross_entropy import cross_entropy
from jaxkern._ops.fixed_point import fixed_point
from jaxkern._ops.graph import Graph
from jaxkern._ops.kmeans import kmeans
from jaxkern._ops.linear_cross_entropy import linear_cross_entropy
from jaxkern._ops.linear_scan import linear_scan
from jaxkern._ops.nearest_centroid import nearest_centroid
from jaxkern._ops.norm import layer_norm, rms_norm
from jaxkern._ops.sample import sample
from jaxkern._ops.segments import segment_max, segment_mean, segment_min, segment_sum
from jaxkern._ops.selective_scan import selective_scan
from jaxkern._ops.softmax import softmax
from jaxkern._ops.solution import Solution
from jaxkern._ops.solve import solve
from jaxkern._ops.top_k import top_k
from jaxkern._primitive.explain import explain
from jaxkern._primitive.setting import implementation

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Graph",
    "Module",
    "Solution",
    "aggregate",
    "benchmark",
    "causal_conv1d",
    "cdiv",
    "cross_entropy",
    "dot_product_attention",
    "elementwise",
    "explain",
    "fixed_point",
    "fuse",
    "implementation",
    "kmeans",
    "layer_norm",
    "linear_cross_entropy",
    "linear_scan",
    "nearest_centroid",
    "rms_norm",
    "sample",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_sum",
    "selective_scan",
    "softmax",
    "solve",
    "testing",
    "top_k",
]
