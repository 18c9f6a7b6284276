"""A tiny checkpoint for the fine-tuning example, with data for it and its logits in NumPy."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from models.llama import checkpoint, model

from support import oracles

WORDS = ["<end>", "<user>", "<assistant>", "?", "ping", "pong", "tick", "tock", "café"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 12,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100,
    "rms_norm_eps": 1e-6,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "?"},
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    for name, content in (
        ("config", CONFIG),
        ("tokenizer", TOKENIZER),
        ("tokenizer_config", settings),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))
    shapes = {"model.embed_tokens": (12, 16), "lm_head": (12, 16), "model.norm": (16,)}
    own = checkpoint.read_config(folder).projections | dict.fromkeys(model.LAYER_NORMS, (16,))
    shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items() for i in (0, 1)}
    rng = np.random.default_rng(0)
    tensors = {
        f"{n}.weight": rng.normal(len(s) == 1, 0.3, s).astype(jnp.bfloat16)
        for n, s in shapes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def textbook_logits(tensors, tokens):
    def weight(name):
        return tensors[f"{name}.weight"].astype(float)

    def rotated(x):
        turns = np.exp(1j * np.arange(len(x))[:, None, None] / [1, 10])
        z = (x[..., :2] + 1j * x[..., 2:]) * turns
        return np.concatenate([z.real, z.imag], -1)

    x, steps = weight("model.embed_tokens")[tokens], len(tokens)
    for layer in ("model.layers.0", "model.layers.1"):
        h = oracles.rms_norm(np, x, weight(f"{layer}.input_layernorm"))
        q, k, v = (
            (h @ weight(f"{layer}.self_attn.{p}_proj").T).reshape(steps, -1, 4) for p in "qkv"
        )
        scores = np.einsum("thd,shd->hts", rotated(q), rotated(k).repeat(2, 1)) / 2
        p = oracles.softmax(np, np.where(np.tri(steps), scores, -np.inf))
        h = np.einsum("hts,shd->thd", p, v.repeat(2, 1)).reshape(steps, -1)
        x = x + h @ weight(f"{layer}.self_attn.o_proj").T
        h = oracles.rms_norm(np, x, weight(f"{layer}.post_attention_layernorm"))
        gate, up = (h @ weight(f"{layer}.mlp.{p}_proj").T for p in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return oracles.rms_norm(np, x, weight("model.norm")) @ weight("lm_head").T
