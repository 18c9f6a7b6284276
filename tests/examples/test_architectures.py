"""The architectures that the fine-tuning example loads, on tiny random checkpoints."""

import json
import zlib

import finetune_lora
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from models.llama import checkpoint, decoding, model
from training import data

import jaxkern as jk
from jaxkern.testing._compare import assert_close

COMMON = {"vocab_size": 6, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 100.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4}
DELTA_NET |= {"linear_value_head_dim": 8, "linear_conv_kernel_dim": 3, "full_attention_interval": 2}
CONFIGS = {
    "mistral": {"sliding_window": 3},
    "qwen2": WINDOW | {"max_window_layers": 3},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"decoder_sparse_step": 2},
    "qwen3_next": EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 12},
}
TOKENS = [1, 4, 2, 0, 5, 3, 3, 1]
# What transformers 5.27.1 gives after TOKENS, for the checkpoints of `write`.
LOGITS = {
    "mistral": [1.08482, -1.4476, 1.93111, 3.30942, 1.27353, -2.09081],
    "qwen2": [-3.07735, -0.04923, -2.16945, 0.06574, -1.13842, 1.90429],
    "qwen3": [0.23831, -1.94609, 0.58201, 1.5229, 0.74568, 0.63739],
    "qwen3_moe": [-2.33996, -0.21539, 0.4938, 1.06014, 0.36578, 1.618],
    "qwen3_next": [-0.18854, -0.35219, 0.76064, 1.00175, -0.10996, 1.76725],
}
each_family = pytest.mark.parametrize("family", CONFIGS)


def write(folder, family, **changes):
    (folder / "config.json").write_text(
        json.dumps(COMMON | {"model_type": family} | CONFIGS[family] | changes)
    )
    config = checkpoint.read_config(folder)
    own = config.shapes
    if family == "qwen2":
        own |= {f"self_attn.{p}_proj.bias": (32 if p == "q" else 16,) for p in "qkv"}
    shapes = {"model.embed_tokens.weight": (6, 16), "lm_head.weight": (6, 16)}
    shapes["model.norm.weight"] = (16,)
    shapes |= {f"model.layers.{i}.{n}": s for n, s in own.items() for i in config.layers_with(n)}
    tensors = {}
    for name, shape in shapes.items():
        rng = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream never changes.
        tensors[name] = np.float32(rng.normal("norm" in name, 0.3, shape))
    for name in [name for name in tensors if ".experts." in name]:
        module, _, parts = name.removesuffix("_proj").rpartition(".")
        for e, matrix in enumerate(tensors.pop(name)):
            halves = np.split(matrix, parts.count("_") + 1)
            for part, half in zip(parts.split("_"), halves, strict=True):
                tensors[f"{module}.{e}.{part}_proj.weight"] = half
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return config, checkpoint.read_params(folder, config, jnp.float32)


@pytest.fixture(autouse=True)
def exact_float32():
    # Attention and experts have no kernels on a CPU.
    with jax.default_matmul_precision("highest"), jk.implementation("auto"):
        yield


@pytest.mark.quick(2)
@each_family
def test_logits_are_those_of_transformers_with_a_cache_too(tmp_path, family, monkeypatch):
    config, params = write(tmp_path, family)
    weights = params, model.Adapter({}, 0)
    hidden = jax.jit(lambda: model.hidden_states(config, *weights, jnp.array([TOKENS])))()
    assert_close(hidden[0, -1] @ model.head(params), np.array(LOGITS[family]), 2e-4)

    # Prompts of unequal length go in pieces, and each has two replies.
    monkeypatch.setattr(decoding, "PROMPT_PIECE", 4)
    tokens = jnp.array([0, 0, TOKENS[-1], 0, 0, 0])
    with decoding.unstacked(config, *weights) as own:
        logits, cache = decoding.prefill(config, own, [TOKENS, TOKENS[:-1], TOKENS[:2]], 1, 2)
        later, _ = decoding.Decoder(config)(own, tokens, jnp.arange(6) > 1, cache)
    for found in logits[1], later[2]:
        assert_close(found, np.array(LOGITS[family]), 2e-4)


@pytest.mark.slow
@pytest.mark.quick(1)
@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_packed_examples_have_the_loss_and_gradient_of_separate_ones(tmp_path, family):
    config, params = write(tmp_path, family, num_hidden_layers=2)
    adapter = jax.tree.map(lambda x: x + 0.05, model.new_adapter(config, 2, jax.random.key(0)))
    spans = [TOKENS[:3], TOKENS, TOKENS[2:7], TOKENS[5:], TOKENS[4:]]
    separate = data.pack([data.Example(tokens, [True] * len(tokens)) for tokens in spans], 99)
    packed = data.fill_rows(separate)
    assert packed[:, 2].tolist() == [[0] * 7, [0, 0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 2, 2, 2]]
    run = jax.jit(jax.value_and_grad(finetune_lora.total_loss, 1), static_argnums=0)
    assert_close(*(run(config, adapter, params, batch) for batch in (packed, separate)), 5e-4)


def test_an_adapter_names_the_layers_that_have_each_projection(tmp_path):
    config, _ = write(tmp_path, "qwen3_next")
    adapter = model.new_adapter(config, 2, jax.random.key(0))
    checkpoint.save_adapter(adapter, tmp_path / "saved", "base", config)
    factors = safetensors.numpy.load_file(tmp_path / "saved/adapter_model.safetensors")
    assert {tuple(name.split(".")[4:6]) for name in factors} == {
        (str(i), "self_attn" if i % 2 else "linear_attn") for i in range(4)
    }
    assert_close(checkpoint.load_adapter(tmp_path / "saved", config), adapter, 0)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}),
        ("qwen2", {"layer_types": ["linear_attention"] * 4}),
        ("qwen3", {"layer_types": ["full_attention"]}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("mistral", {"sliding_window": 0}),
        ("qwen3_moe", {"num_experts_per_tok": 5}),
        ("qwen3_moe", {"mlp_only_layers": 1}),
        ("qwen3_next", {"linear_key_head_dim": "4"}),
    ],
)
def test_a_field_that_it_would_misread_is_named(tmp_path, family, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        write(tmp_path, family, **change)
