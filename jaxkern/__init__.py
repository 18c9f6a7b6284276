"""CUDA kernels for JAX that work under every transform."""

from jaxkern import _pickling, testing
from jaxkern._accelerate.accelerate import accelerate
from jaxkern._accelerate.quantize_weights import quantize_weights
from jaxkern._custom.elementwise import elementwise
from jaxkern._custom.extension.extension import load_extension
from jaxkern._custom.module import Inspection, Kernel, Module, cdiv
from jaxkern._fuse.fuse import fuse
from jaxkern._jit.compiler import CompileError
from jaxkern._measure import Measurement, benchmark
from jaxkern._ops.attention.cached_attention import cached_attention
from jaxkern._ops.attention.dot_product_attention import dot_product_attention
from jaxkern._ops.cluster.kmeans import Clustering, kmeans
from jaxkern._ops.cluster.nearest_centroid import nearest_centroid
from jaxkern._ops.experts.moe import moe
from jaxkern._ops.experts.ragged_dot import ragged_dot
from jaxkern._ops.linear.linear import linear
from jaxkern._ops.loss.cross_entropy import cross_entropy
from jaxkern._ops.loss.linear_cross_entropy import linear_cross_entropy
from jaxkern._ops.loss.post_training import LogProbs, linear_kl_divergence, linear_log_probs
from jaxkern._ops.norm.fused import add_rms_norm, gated_rms_norm
from jaxkern._ops.norm.norm import layer_norm, rms_norm
from jaxkern._ops.norm.softmax import softmax
from jaxkern._ops.quantized.quantize import quantize
from jaxkern._ops.quantized.quantized import Quantized
from jaxkern._ops.sampling.sample import sample
from jaxkern._ops.sampling.top_k import top_k
from jaxkern._ops.scan.causal_conv1d import causal_conv1d
from jaxkern._ops.scan.linear_attention.ops import gated_delta_rule, linear_attention
from jaxkern._ops.scan.linear_scan import linear_scan
from jaxkern._ops.scan.selective_scan import selective_scan
from jaxkern._ops.solve.fixed_point import fixed_point
from jaxkern._ops.solve.linear_solve import solve
from jaxkern._ops.solve.solution import Solution
from jaxkern._ops.sparse.aggregate import aggregate
from jaxkern._ops.sparse.graph import Graph
from jaxkern._ops.sparse.segments import segment_max, segment_mean, segment_min, segment_sum
from jaxkern._primitive.explain import explain
from jaxkern._primitive.settings import implementation

__version__ = "0.2.0"

__all__ = [
    "Clustering",
    "CompileError",
    "Graph",
    "Inspection",
    "Kernel",
    "LogProbs",
    "Measurement",
    "Module",
    "Quantized",
    "Solution",
    "accelerate",
    "add_rms_norm",
    "aggregate",
    "benchmark",
    "cached_attention",
    "causal_conv1d",
    "cdiv",
    "cross_entropy",
    "dot_product_attention",
    "elementwise",
    "explain",
    "fixed_point",
    "fuse",
    "gated_delta_rule",
    "gated_rms_norm",
    "implementation",
    "kmeans",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_probs",
    "linear_scan",
    "load_extension",
    "moe",
    "nearest_centroid",
    "quantize",
    "quantize_weights",
    "ragged_dot",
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

_pickling.publish(
    Clustering, CompileError, Graph, Inspection, LogProbs, Measurement, Quantized, Solution
)
_pickling.make_exportable(Clustering, Graph, LogProbs, Solution)
