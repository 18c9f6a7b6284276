"""Uses `jk.linear_scan` inside a PyTorch model, with its gradient. Arrays cross with no copy."""

import os
from typing import Any

# JAX would otherwise take most of the card's memory for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch

import jaxkern as jk


@jax.jit
def scan(a: jax.Array, b: jax.Array) -> jax.Array:
    return jk.linear_scan(a, b, axis=1)


@jax.jit
def scan_gradients(a: jax.Array, b: jax.Array, cotangent: jax.Array) -> Any:
    return jax.vjp(scan, a, b)[1](cotangent)


def in_jax(function: Any, *tensors: torch.Tensor) -> Any:
    """DLPack makes each side's stream wait for the other's writes."""
    arrays = [jax.dlpack.from_dlpack(tensor.detach().contiguous()) for tensor in tensors]
    return jax.tree.map(torch.from_dlpack, function(*arrays))


class LinearScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return in_jax(scan, a, b)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return in_jax(scan_gradients, *ctx.saved_tensors, cotangent)


class GatedRecurrence(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs, self.out = torch.nn.Linear(1, 2 * width), torch.nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.inputs(x).chunk(2, -1)
        kept = torch.sigmoid(gate + 2)
        return self.out(LinearScan.apply(kept, (1 - kept) * value))


def main() -> list[float]:
    """Learns the mean of the last eight inputs."""
    torch.manual_seed(0)
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    model, losses = GatedRecurrence(32).to(device), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(201):
        x = torch.randn(16, 256, 1, device=device)
        target = torch.nn.functional.pad(x, (0, 0, 7, 0)).unfold(1, 8, 1).mean(-1)
        loss = torch.nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            losses.append(loss.item())
            print(f"step {step:3}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
