"""PyTorch's own kernels, and those of flash-linear-attention, mamba-ssm, Liger and flash-kmeans."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._bench.peers.peer import Peer
from jaxkern._bench.peers.torch_calls import call, to_torch


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    return torch.compile(function, dynamic=False)


def _delta_rule(*args: jax.Array) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    rule = chunk_kda if args[3].ndim == 4 else chunk_gated_delta_rule
    return call(lambda *tensors: rule(*tensors, scale=1.0)[0], *args)


def _mamba2(q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array) -> Any:
    """Mamba-2's decay is `exp(dt * A)`, and its values are `dt * x`."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    dt, A = -log_decay, -jnp.ones(v.shape[2])
    x = (v / dt[..., None]).astype(v.dtype)
    return call(partial(mamba_chunk_scan_combined, chunk_size=256), x, dt, A, k, q)


def _selective_scan(x: jax.Array, dt: jax.Array, A: jax.Array, B: jax.Array, C: jax.Array) -> Any:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    return call(selective_scan_fn, x.mT, dt.mT, A, B.mT, C.mT).mT


DELTA_RULE = Peer("flash-linear-attention", "fla", _delta_rule)
# The gradient of log_decay passes through x too, and its two large terms nearly cancel.
MAMBA2 = Peer("mamba-ssm", "mamba_ssm", _mamba2, tolerance=0.1)
SELECTIVE_SCAN = Peer("mamba-ssm", "mamba_ssm", _selective_scan)


def _grouped_matmul(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Any:
    import torch

    return call(partial(torch._grouped_mm, offs=to_torch(sizes.cumsum())), lhs, rhs)


GROUPED_MATMUL = Peer("PyTorch", "torch", _grouped_matmul)


def _scaled_matmul(has_blocks: bool, x: jax.Array, weight: jax.Array) -> Any:
    """cuBLAS's FP8 GEMMs, with our scales or with one for each tensor. Rounding is compiled."""
    import torch

    def rounded(x: Any, rows: int) -> tuple[Any, Any]:
        """Codes with the last axis contiguous, and a scale for each `rows` x 128."""
        height, width = (rows, 128) if has_blocks else x.shape
        blocks = x.float().unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn).reshape(x.shape).contiguous()
        scales = scales[:, 0, :, 0]
        return codes, scales.T.contiguous().T if rows == 1 else scales.contiguous()

    def product(a: tuple[Any, Any], b: tuple[Any, Any]) -> Any:
        return torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=torch.bfloat16)

    @_compiled
    def value(x: Any, weight: Any) -> Any:
        return rounded(x, 1), rounded(weight.T, 128)

    @_compiled
    def gradients(x: Any, weight: Any, d_y: Any) -> Any:
        return (rounded(d_y, 1), rounded(weight, 128)), (rounded(x.T, 1), rounded(d_y.T, 1))

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any, weight: Any) -> Any:
            context.save_for_backward(x, weight)
            return product(*value(x.detach(), weight.detach()))

        @staticmethod
        def backward(context: Any, d_y: Any) -> Any:
            saved = (x.detach() for x in context.saved_tensors)
            return tuple(product(*pair) for pair in gradients(*saved, d_y))

    return call(Layer.apply, x, weight)


SCALED_MATMULS = [
    Peer(f"PyTorch, scales for each {unit}", "torch", partial(_scaled_matmul, unit == "block"))
    for unit in ("block", "tensor")
]


def _flex_attention(
    mask_mod: Callable[..., Any], score_mod: Callable[..., Any] | None, *operands: jax.Array
) -> Any:
    from torch.nn.attention import flex_attention as flex

    batch, length = operands[0].shape[:2]
    device = to_torch(jnp.zeros(1)).device
    attend = partial(
        _compiled(flex.flex_attention),
        score_mod=score_mod,
        block_mask=flex.create_block_mask(mask_mod, batch, None, length, length, device),
    )
    return call(attend, *(x.swapaxes(1, 2) for x in operands[:3])).swapaxes(1, 2)


def flex_attention(
    mask_mod: Callable[..., Any], score_mod: Callable[..., Any] | None = None
) -> Peer:
    """It takes the first three arguments of the workload."""
    return Peer("FlexAttention", "torch", partial(_flex_attention, mask_mod, score_mod))


def causal_attention(softcap: float = 0.0) -> Peer:
    """A fourth argument, if there is one, holds the documents' ids."""

    def capped(score: Any, b: Any, head: Any, i: Any, j: Any) -> Any:
        return softcap * (score / softcap).tanh()

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array | None = None) -> Any:
        documents = None if ids is None else to_torch(ids)

        def is_visible(b: Any, head: Any, i: Any, j: Any) -> Any:
            return i >= j if documents is None else (i >= j) & (documents[b, i] == documents[b, j])

        return _flex_attention(is_visible, capped if softcap else None, q, k, v)

    return Peer("FlexAttention", "torch", attend)


def _kmeans_step(x: jax.Array, centroids: jax.Array) -> Any:
    from flash_kmeans import triton_centroid_update_sorted_euclid
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    def step(x: Any, centroids: Any, squared_norms: Any) -> Any:
        labels = euclid_assign_triton(x, centroids, squared_norms)
        return labels[0].int(), triton_centroid_update_sorted_euclid(x, labels, centroids)[0]

    # It computes the points' norms once for all of its steps.
    squared_norms = jnp.sum(x.astype(jnp.float32) ** 2, -1).astype(x.dtype)
    labels, means = call(step, x[None], centroids.astype(x.dtype)[None], squared_norms[None])
    return labels, means.astype(centroids.dtype)


KMEANS_STEP = Peer("flash-kmeans", "flash_kmeans", _kmeans_step)


def _compiled_row_op(op: str, *args: jax.Array) -> Any:
    from torch.nn import functional as F

    def rms_norm(x: Any, weight: Any) -> Any:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    functions: dict[str, Callable[..., Any]] = {
        "rms_norm": rms_norm,
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        "add_rms_norm": lambda x, other, weight: (rms_norm(total := x + other, weight), total),
        "gated_rms_norm": lambda x, gate, weight: rms_norm(x, weight) * F.silu(gate),
        "softmax": lambda x: F.softmax(x, -1),
    }
    return call(_compiled(functions[op]), *args)


def _liger_row_op(op: str, *args: jax.Array) -> Any:
    from liger_kernel.transformers import functional as liger

    functions: dict[str, Callable[..., Any]] = {
        "rms_norm": lambda *x: liger.liger_rms_norm(*x, 1e-6, in_place=False),
        "layer_norm": lambda *x: liger.liger_layer_norm(*x, 1e-5),
        "add_rms_norm": lambda *x: liger.liger_fused_add_rms_norm(*x, 1e-6, in_place=False),
        "softmax": liger.liger_softmax,
    }
    return call(functions[op], *args)


def row_op(op: str) -> list[Peer]:
    """For a norm or softmax, by jaxkern's name for it."""
    peers = [Peer("torch.compile", "torch", partial(_compiled_row_op, op), needs_gpu=False)]
    if op != "gated_rms_norm":
        peers.append(Peer("Liger", "liger_kernel", partial(_liger_row_op, op)))
    return peers


def _compiled_cross_entropy(reduction: str, logits: jax.Array, labels: jax.Array) -> Any:
    from torch.nn import functional as F

    loss = _compiled(lambda z, target: F.cross_entropy(z.float(), target, reduction=reduction))
    return call(partial(loss, target=to_torch(labels).long()), logits)


def _liger_cross_entropy(reduction: str, logits: jax.Array, labels: jax.Array) -> Any:
    from liger_kernel.transformers.functional import liger_cross_entropy

    loss = partial(liger_cross_entropy, target=to_torch(labels).long(), reduction=reduction)
    return call(loss, logits)


def cross_entropy(reduction: str) -> list[Peer]:
    compiled = partial(_compiled_cross_entropy, reduction)
    return [
        Peer("torch.compile", "torch", compiled, needs_gpu=False),
        Peer("Liger", "liger_kernel", partial(_liger_cross_entropy, reduction)),
    ]


def _liger_linear_loss(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    loss = partial(liger_fused_linear_cross_entropy, target=to_torch(labels).long())
    return call(loss, hidden, weight.T)


LINEAR_CROSS_ENTROPY = Peer("Liger", "liger_kernel", _liger_linear_loss)
