"""`python -m jaxkern info` and `python -m jaxkern bench`."""

import argparse
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib.version

import jaxkern
from jaxkern import _native
from jaxkern._bench import report, runner, sweep
from jaxkern._bench.figures import Figures
from jaxkern._bench.programs import on_gpu
from jaxkern._jit import launch
from jaxkern._jit.compiler import Unsupported
from jaxkern._ops import templates
from jaxkern._primitive import compat, settings

# For the ops whose kernels are compiled at run time, one of their targets.
_TEMPLATE_TARGETS = {
    "cached_attention": "jaxkern_cached_attention_fwd",
    "dot_product_attention": "jaxkern_flash_attention_fwd",
    "gated_delta_rule": "jaxkern_chunked_attention_scan",
    "linear": "jaxkern_few_rows",
    "linear_attention": "jaxkern_chunked_attention_scan",
    "linear_kl_divergence": "jaxkern_logit_gemm",
    "linear_log_probs": "jaxkern_logit_gemm",
    "moe": "jaxkern_grouped_gemm_out",
    "ragged_dot": "jaxkern_grouped_gemm_out",
}


def _built_in_ops() -> list[str]:
    return [
        name
        for name in jaxkern.__all__
        if getattr(getattr(jaxkern, name), "__module__", "").startswith("jaxkern._ops.")
        and name.islower()
        and name not in ("quantize", "solve")  # They are made of XLA's own calls.
    ]


def _why_no_kernels(op: str, where: str) -> str | None:
    if settings.choice.value == "reference":
        return "the implementation is 'reference'"
    if op == "fuse":
        try:
            launch.compiler_for(where)
        except Unsupported as reason:
            return str(reason)
        return None
    if op in _TEMPLATE_TARGETS:
        return templates.missing_reason(_TEMPLATE_TARGETS[op], where)
    return _native.missing_reason(f"jaxkern_{op.replace('kmeans', 'nearest_centroid')}_fwd", where)


def _info() -> None:
    devices, where = jax.local_devices(), compat.platform_of()
    architectures = _native.CUDA_ARCHITECTURES.split()
    print(f"jaxkern         {jaxkern.__version__} in {Path(__file__).parent}")
    print(f"python          {platform.python_version()}")
    print(f"jax             {jax.__version__}, jaxlib {jaxlib.version.__version__}")
    print(f"built against   jaxlib {_native.BUILT_AGAINST}")
    print(f"CUDA kernels    {', '.join(f'sm_{a}' for a in architectures) or 'not built'}")
    print(f"devices         {len(devices)} x {devices[0].device_kind} ({where})")
    print(f"implementation  {settings.choice.value}\n")
    for op in *_built_in_ops(), "fuse":
        reason = _why_no_kernels(op, where)
        print(f"{op:22}{f'plain JAX, because {reason}' if reason else f'{where} kernels'}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of calls")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxkern", description=jaxkern.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say what was built and what will run")
    bench = commands.add_parser("bench", help="time the ops beside plain JAX")
    bench.add_argument("names", nargs="*", metavar="NAME", help="run workloads that start with it")
    bench.add_argument("--sweep", type=_positive, metavar="N", help="time N random calls instead")
    bench.add_argument("--seed", type=int, metavar="S", help="of the sweep (default: 0)")
    bench.add_argument("--with-peers", action="store_true", help="time installed libraries as well")
    bench.add_argument("--json", type=Path, metavar="F", help="write the figures to F")
    bench.add_argument("--plot", type=Path, metavar="F", help="draw them to F (.png, .svg, .pdf)")
    args = parser.parse_args(argv)

    if args.command == "info":
        _info()
        return 0
    if args.seed is not None and not args.sweep:
        bench.error("--seed needs --sweep")
    try:
        report.check_destinations(args.json, args.plot)
        drawn = args.sweep and sweep.workloads(args.sweep, args.seed or 0, on_gpu())
        workloads = runner.select(drawn or runner.fixed_workloads(), args.names)
    except ValueError as error:
        bench.error(str(error))

    def save_so_far(figures: Figures) -> None:
        if args.json and not args.json.is_fifo() and not args.json.is_char_device():
            report.write_json(figures, args.json)

    figures = runner.run(workloads, args.with_peers, save_so_far)
    if args.sweep:
        print(report.format_worst(figures))
    if args.json:
        report.write_json(figures, args.json)
    if args.plot:
        report.plot(figures, args.plot)
    return 1 if figures.failures else 0


if __name__ == "__main__":
    sys.exit(main())
