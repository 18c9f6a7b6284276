"""Runs every op's kernels on the tests' ragged sizes under each tool of compute-sanitizer."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxkern._jit import cards

TESTS = Path(__file__).parent.parent / "tests"
EXERCISE = sys.executable, "-m", "support.exercise"
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
ENVIRONMENT = {
    # One allocation for each buffer, or an overrun would land inside XLA's pool unseen.
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "XLA_FLAGS": " ".join(
        [
            "--xla_gpu_enable_command_buffer=",
            "--xla_gpu_autotune_level=0",  # The autotuner reads memory that it never wrote.
            # initcheck does not see what cuBLAS's kernels write, so matmuls become plain loops.
            "--xla_gpu_enable_triton_gemm=false",
            f"--xla_gpu_gemm_rewrite_size_threshold={2**40}",
        ]
    ),
}


def sanitize(tool: str, op: str) -> bool:
    # initcheck must see every kernel's writes. The other tools need to see only ours.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kernel_substring=jaxkern"]
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only_ours]
        # Following XLA into the compilers that it starts can crash the sanitizer.
        command += ["--target-processes", "application-only"]
        command += ["--report-api-errors", "no", "--log-file", log.name]
        run = subprocess.run(
            [*command, *EXERCISE, op],
            cwd=TESTS,
            env=os.environ | ENVIRONMENT,
            capture_output=True,
            text=True,
        )
        findings = log.read().strip().splitlines()
    summary = [run.stdout.strip(), *findings[-1:]]
    print(f"{tool:10} {op:21}", *summary, flush=True)
    if run.returncode:
        print(*findings[:30], run.stderr[-2000:], sep="\n", flush=True)
    return run.returncode == 0


def can_check(tool: str, op: str) -> bool:
    if (tool, op) == ("racecheck", "fixed_point"):
        return False  # The tool crashes on a graph with a WHILE node.
    # It does not see what TMA stores, which one of these kernels passes to the next on Hopper.
    uses_tma = any(card.has_wgmma for card in cards.wanted())
    reads_tma_stores = uses_tma and op in (
        "dot_product_attention",
        "linear_attention",
        "gated_delta_rule",
    )
    return not (tool == "initcheck" and reads_tma_stores)


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process only asks for the cards.
    ops = sys.argv[1:] or subprocess.check_output(EXERCISE, cwd=TESTS, text=True).split()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [
            pool.submit(sanitize, tool, op) for op in ops for tool in TOOLS if can_check(tool, op)
        ]
    sys.exit(0 if all(run.result() for run in runs) else 1)


if __name__ == "__main__":
    main()
