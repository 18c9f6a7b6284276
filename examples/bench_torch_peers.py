"""Times torch.compile and Liger Kernel on the bench's norms and losses, where they are installed.

    python examples/bench_torch_peers.py [NAME ...]

`python -m jaxkern bench --with-peers` times these and other libraries beside jaxkern.
"""

import importlib.util
import os
import sys

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leave the card's memory to PyTorch.

from jaxkern._bench import runner
from jaxkern._bench.programs import Programs

OPS = "rms_norm", "layer_norm", "cross_entropy"


def main(names: list[str]) -> None:
    if not importlib.util.find_spec("torch"):
        sys.exit("This script needs PyTorch: pip install torch liger-kernel")
    import torch

    if not torch.cuda.is_available():
        sys.exit("This script needs a GPU that PyTorch can use.")
    try:
        workloads = runner.select(names)
    except ValueError as error:
        sys.exit(str(error))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload in workloads:
        programs = Programs(workload)
        for peer in workload.peers:
            if workload.op in OPS and peer.is_available:
                milliseconds = 1e3 * programs.time_in_torch(peer, programs.arguments())
                print(f"{workload.name:48}{peer.name:15}{milliseconds:9.4f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
