"""Times torch.compile and Liger Kernel on the bench's workloads, where they are installed.

    python examples/bench_torch_peers.py [NAME ...]

Times are summed kernel times, so Python's overhead does not count against PyTorch. A `vjp` row is
the backward pass alone, with what the forward pass saved.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leave the card's memory to PyTorch.

import jax.numpy as jnp

from jaxkern._bench import runner
from jaxkern._bench.workload import Workload

CALLS = 10


def peers_of(op: str) -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional as F

    eager: dict[str, Callable[..., Any]] = {
        "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        "cross_entropy": lambda z, labels: F.cross_entropy(z.float(), labels),
    }
    if op not in eager:
        return {}
    torch.compiler.reset()
    peers = {"torch.compile": torch.compile(eager[op], dynamic=False)}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import functional as liger

        peers["Liger"] = {
            "rms_norm": lambda x, w: liger.liger_rms_norm(x, w, 1e-6, in_place=False),
            "layer_norm": lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
            "cross_entropy": liger.liger_cross_entropy,
        }[op]
    return peers


def one_call(workload: Workload, peer: Callable[..., Any]) -> Callable[[], Any]:
    import torch

    dtype = getattr(torch, jnp.dtype(workload.dtype).name)
    rows, width = workload.shape
    parameters = {"rms_norm": 1, "layer_norm": 2}.get(workload.op, 0)
    floats = [
        torch.randn(shape, dtype=dtype, device="cuda", requires_grad=workload.mode != "fwd")
        for shape in [(rows, width), *[(width,)] * parameters]
    ]
    args = floats if parameters else [*floats, torch.randint(width, (rows,), device="cuda")]
    if workload.mode == "fwd":
        return lambda: peer(*args)
    if workload.mode == "value_and_grad":
        return lambda: torch.autograd.grad(peer(*args), floats)
    result = peer(*args)
    cotangent = torch.randn_like(result)
    return lambda: torch.autograd.grad(result, floats, cotangent, retain_graph=True)


def kernel_milliseconds(call: Callable[[], Any]) -> float:
    import torch

    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / CALLS / 1e3


def main(names: list[str]) -> None:
    if not importlib.util.find_spec("torch"):
        sys.exit("This script needs PyTorch: pip install torch liger-kernel")
    import torch._functorch.config

    if not torch.cuda.is_available():
        sys.exit("This script needs a GPU that PyTorch can use.")
    torch._functorch.config.donated_buffer = False  # Lets one backward pass run many times.
    try:
        workloads = runner.select(names)
    except ValueError as error:
        sys.exit(str(error))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload in workloads:
        if workload.mode == "jvp":  # Neither peer has forward mode.
            continue
        for name, peer in peers_of(workload.op).items():
            milliseconds = kernel_milliseconds(one_call(workload, peer))
            print(f"{workload.name:48}{name:15}{milliseconds:9.4f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
