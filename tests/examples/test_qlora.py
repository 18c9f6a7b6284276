"""The fine-tuning example on quantised weights."""

import json

import finetune_lora
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from models.llama import checkpoint, model
from support import tiny_llama
from support.tiny_llama import chat, jsonl, textbook_logits

from jaxkern.testing._compare import assert_close

folder = tiny_llama.folder
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(**changes):
    groups = {"group_0": {"weights": INT4 | changes}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def packed(values):
    nibbles = (values + 8).reshape(len(values), -1, 8) << 4 * np.arange(8)
    return nibbles.sum(-1).astype(np.uint32).view(np.int32)


def as_int4(name, shape, rng):
    values, zero_points = rng.integers(-8, 8, shape), rng.integers(-8, 8, (shape[0], 1))
    scales = np.float32(rng.uniform(0.02, 0.05, zero_points.shape))
    parts = {"packed": packed(values), "scale": scales, "zero_point": packed(zero_points.T).T}
    stored = {f"{name}_{part}": x for part, x in parts.items()}
    return stored | {f"{name}_shape": np.array(shape)}, (values - zero_points) * scales


def as_fp8(name, shape, rng):
    values = rng.normal(0, 100, shape).clip(-448, 448).astype(jnp.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": np.float32([[0.003]])}, np.float64(values) * 0.003


@pytest.mark.parametrize(("settings", "draw"), [(compressed(), as_int4), (FP8, as_fp8)])
@jax.default_matmul_precision("highest")
def test_a_quantised_checkpoint_gives_the_logits_of_its_values(folder, settings, draw):
    tensors, rng = (
        safetensors.numpy.load_file(folder / "model.safetensors"),
        np.random.default_rng(0),
    )
    stored = {name: x for name, x in tensors.items() if "_proj" not in name}
    for name in sorted(tensors.keys() - stored.keys()):
        parts, tensors[name] = draw(name, tensors[name].shape, rng)
        stored |= parts
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    configure(folder, settings)

    config, tokens = checkpoint.read_config(folder), np.arange(9)
    params = checkpoint.read_params(folder, config, jnp.float32)
    hidden = model.hidden_states(config, params, model.Adapter({}, 1.0), tokens[None])
    assert_close(hidden[0] @ model.head(params), textbook_logits(tensors, tokens), 1e-4)
    with pytest.raises(ValueError, match="quantised already"):
        checkpoint.read_params(folder, config, jnp.float32, "nf4")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method must be compressed-tensors or fp8, got awq"),
        ({"quant_method": "fp8"}, "weight_block_size must be"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "got nvfp4-pack-quantized"),
        (compressed(num_bits=8), "num_bits must be 4, got 8"),
        (compressed(actorder="group"), "actorder must be .*, got group"),
    ],
)
def test_another_scheme_is_refused_by_name(folder, settings, message):
    configure(folder, settings)
    with pytest.raises(ValueError, match=message):
        checkpoint.read_config(folder)


def test_qlora_learns_the_replies(folder, tmp_path, capsys):
    (data := tmp_path / "data.jsonl").write_text(
        jsonl(chat("ping", "pong"), chat("tick", "tock")) * 3
    )
    options = "--prompt ping --steps 40 --learning-rate 0.01 --quantize nf4 --no-comparison"
    paths = "--model", folder, "--data", data, "--output", tmp_path / "new"
    losses = finetune_lora.main([*options.split(), *map(str, paths)])
    assert losses[-1] < losses[0] / 5
    assert "--- after\npong\n" in capsys.readouterr().out
    params = checkpoint.read_params(folder, checkpoint.read_config(folder), jnp.float32, "nf4")
    assert params["layers"]["mlp.up_proj.weight"].format == "nf4"
