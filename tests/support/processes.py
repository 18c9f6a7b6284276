"""Starts two processes that JAX joins over loopback: on CPU devices, or on one card with NCCL."""

import os
import socket
import subprocess
import sys

from support.helpers import ON_GPU

DEVICES = 2 if ON_GPU else 4  # Of both together.


def _environment(rank):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    if not ON_GPU:
        flags = environment["XLA_FLAGS"].replace("device_count=4", "device_count=2")
        return environment | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
    nccl = {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return environment | nccl | {"JAX_LOCAL_DEVICE_IDS": "0"}


def start_two(*arguments, **options):
    """Each runs Python on these arguments, and those that say where it meets the other."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *arguments, "--coordinator", address, "--processes", "2"]
    return [
        subprocess.Popen(
            [*command, "--process-id", str(rank)],
            env=_environment(rank) | {"JAX_COORDINATOR_BIND_ADDRESS": address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        for rank in range(2)
    ]


def outputs_of(processes, timeout=300):
    """What each printed. All must succeed."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    return outputs
