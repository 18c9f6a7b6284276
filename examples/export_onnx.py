"""Converts the small transformer to ONNX, and checks its logits in ONNX Runtime.

ONNX has no custom calls, so the model is traced under `jk.implementation("reference")`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from flax import nnx
from jax2onnx import to_onnx
from models.transformer import Transformer

import jaxkern as jk


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("model.onnx"), help="a new file")
    args = parser.parse_args(argv)
    if args.output.exists() or not args.output.parent.is_dir():
        parser.error(f"{args.output} exists, or its folder does not; choose another --output")
    model = Transformer(512, 64, 2, 32, jnp.float32, nnx.Rngs(0))
    tokens = np.random.default_rng(0).integers(512, size=(2, 32), dtype=np.int32)

    # jax2onnx replaces parts of jax.numpy while it traces, so it gets a program that is traced.
    with jk.implementation("reference"):
        traced = jax.make_jaxpr(model)(tokens)
    converted = to_onnx(lambda x: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0], [tokens])
    args.output.write_bytes(converted.SerializeToString())

    session = onnxruntime.InferenceSession(args.output, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: tokens})
    with jax.default_matmul_precision("highest"):
        difference = float(np.abs(logits - model(jnp.asarray(tokens))).max())
    print(f"saved {args.output}; its logits are within {difference:.1e} of the kernels'")
    return difference


if __name__ == "__main__":
    main()
