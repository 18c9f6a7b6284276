"""The fine-tuning example, on a tiny checkpoint that these tests write."""

import json
import os

import bench_llama
import finetune_lora
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from models.llama import checkpoint, decoding, model
from support import tiny_llama
from support.tiny_llama import CONFIG, TEMPLATE, chat, jsonl, textbook_logits
from training import chat_template, data, generation

import jaxkern as jk
from jaxkern.testing._compare import assert_close

folder = tiny_llama.folder


@jax.default_matmul_precision("highest")
def test_a_saved_adapter_means_what_peft_does_and_the_cache_changes_nothing(folder, tmp_path):
    config = checkpoint.read_config(folder)
    params = checkpoint.read_params(folder, config, jnp.float32)
    adapter = jax.tree.map(lambda x: x + 0.05, model.new_adapter(config, 3, jax.random.key(0)))
    checkpoint.save_adapter(adapter, tmp_path / "saved", "base")

    settings = json.loads((tmp_path / "saved/adapter_config.json").read_text())
    factors = safetensors.numpy.load_file(tmp_path / "saved/adapter_model.safetensors")
    merged = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in merged if "proj" in name]:
        a, b = (factors[f"base_model.model.{name[:-7]}.lora_{side}.weight"] for side in "AB")
        merged[name] = merged[name].astype(float) + settings["lora_alpha"] / settings["r"] * b @ a

    adapter, prompt = checkpoint.load_adapter(tmp_path / "saved", config), [1, 4, 7]
    with decoding.unstacked(config, params, adapter) as weights:
        start = *decoding.prefill(config, weights, [prompt], 6), jax.random.key(0)
        drawn = generation.sample(decoding.Decoder(config), weights, *start, 6, temperature=0)
    tokens = prompt + drawn.tokens[0].tolist()
    expected = textbook_logits(merged, tokens)
    assert tokens[3:] == expected[2:-1].argmax(-1).tolist()
    hidden = model.hidden_states(config, params, adapter, jnp.array([tokens]))
    assert_close(hidden[0] @ model.head(params), expected, 1e-4)


def test_it_learns_the_replies_and_loads_them_again(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jk, "benchmark", lambda *args: jk.Measurement(1.0, 0, 1.0))
    (path := tmp_path / "data.jsonl").write_text(
        jsonl(chat("ping", "pong"), chat("tick", "tock")) * 3
    )
    common = ["--model", str(folder), "--data", str(path), "--prompt", "ping"]
    training = ["--output", str(tmp_path / "new"), "--steps", "40", "--learning-rate", "0.01"]
    losses = finetune_lora.main(common + training)
    assert losses[-1] < losses[0] / 5
    assert "--- after\npong\n" in capsys.readouterr().out
    finetune_lora.main([*common, "--adapter", str(tmp_path / "new"), "--steps", "0"])
    assert "--- sample\npong\n" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        finetune_lora.main(common + training)
    assert "new exists" in capsys.readouterr().err


def test_a_failed_save_leaves_nothing(folder, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    adapter = model.new_adapter(checkpoint.read_config(folder), 1, jax.random.key(0))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        checkpoint.save_adapter(adapter, tmp_path / "saved", "base")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_replies_are_learned_however_the_file_was_saved(folder, tmp_path, encoding):
    lines = jsonl(chat("ping", "pong café", "tick", "tock"), {"text": "tick tock"})
    (tmp_path / "data").write_bytes(f"\n{lines} \n".replace("\n", "\r\n").encode(encoding))
    packed = data.pack(data.read(tmp_path / "data", None, data.Tokenizer(folder), 99), 99)
    assert packed[0, 0].tolist() == [1, 4, 0, 2, 5, 8, 0, 1, 6, 0, 2, 7]
    assert packed[0, 1].clip(-1).tolist() == [-1, -1, -1, 5, 8, 0, -1, -1, -1, -1, 7, 0]
    assert packed[1, :, :3].tolist() == [[6, 7, 0], [7, 0, -100]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'text': 1}", "not JSON at column 2"),
        ('["ping"]', 'expected an object with either "text" or "messages"'),
        ('{"text": ""}', '"text" must be a string'),
        ('{"text": "\\ud800"}', "surrogates not allowed"),
        ('{"messages": [{"role": "robot", "content": "ping"}]}', 'a "role" of'),
        (json.dumps(chat("ping")), 'a reply from the "assistant"'),
        (json.dumps(chat("ping " * 20, "pong")), "nothing to learn in its first 8 tokens"),
    ],
)
def test_a_bad_line_is_named(folder, tmp_path, line, message):
    (tmp_path / "data").write_text(f"\n{jsonl(chat('ping', 'pong'))}{line}\n")
    with pytest.raises(ValueError, match=f"data, line 3: .*{message}"):
        data.read(tmp_path / "data", None, data.Tokenizer(folder), 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type must be llama, mistral, .* got gpt2"),
        ({"rope_scaling": {"type": "yarn"}}, "default, linear or llama3, got yarn"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
        ({"num_hidden_layers": 1}, "has model.layers.1"),
    ],
)
def test_a_checkpoint_that_it_would_misread_is_refused(folder, change, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match=message):
        checkpoint.read_params(folder, checkpoint.read_config(folder), jnp.float32)


def test_both_sides_of_the_llama_bench_have_one_loss(folder):
    steps = [
        bench_llama.Step(checkpoint.read_config(folder), 8, c) for c in ("kernel", "reference")
    ]
    ours, plain = (step.run(step.compile(2), 2)[1] for step in steps)
    assert ours == pytest.approx(plain, rel=1e-3)


def test_a_template_has_the_filters_and_variables_of_transformers():
    template = (
        "{{ tools is none }} {{ pad_token }} "
        "{% generation %}{{ messages | tojson }}{% endgeneration %}"
    )
    text = chat_template.render(template, [{"z": "<é>", "a": None}], pad_token="<pad>")
    assert text == 'True <pad> [{"z": "<é>", "a": null}]'


def test_completions_and_tool_calls(folder):
    tokenizer = data.Tokenizer(folder)
    example = tokenizer.encode({"prompt": "ping tick", "completion": " pong"})
    assert (example.tokens, example.loss_mask) == ([4, 6, 5, 0], [False, False, True, True])
    messages = chat("ping", "pong", "tick", "tock")["messages"]
    example = tokenizer.encode({"prompt": messages[:3], "completion": messages[3:]})
    assert np.array(example.tokens)[example.loss_mask].tolist() == [7, 0]
    messages[1] |= {"content": None, "tool_calls": [{"function": {"name": "f"}}]}
    assert sum(tokenizer.encode({"messages": messages}).loss_mask) == 4


@pytest.mark.parametrize(
    "added",
    [
        {"added_tokens_decoder": {"9": {"content": "<turn>", "special": True}}},
        {"additional_special_tokens": ["<turn>"]},
        {"extra_special_tokens": {"turn_token": "<turn>"}},
        {"pad_token": {"content": "<turn>"}},
    ],
    ids=lambda added: next(iter(added)),
)
def test_the_settings_may_add_a_token(folder, added):
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"} | added))
    assert data.Tokenizer(folder).encode({"text": "ping<turn>pong"}).tokens == [4, 9, 5, 0]


def test_a_prompt_for_sampling_may_open_a_thought(folder):
    template = TEMPLATE.replace("<assistant> {% endif", "<assistant> tick {% endif")
    settings = {"eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    question, answer = chat("ping", "pong")["messages"]
    for record in {"prompt": [question], "completion": [answer]}, chat("ping", "pong"):
        example = data.Tokenizer(folder).encode(record)
        assert np.compress(example.loss_mask, example.tokens).tolist() == [5, 0]


def test_a_tied_table_may_be_stored_as_the_head(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": True}))
    params = checkpoint.read_params(folder, checkpoint.read_config(folder), jnp.bfloat16)
    np.testing.assert_array_equal(params["model.embed_tokens.weight"], tensors["lm_head.weight"])
    assert "lm_head.weight" not in params


def test_a_llama_2_tokenizer_adds_no_space_after_a_special_token(folder):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    described = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<end>", "special": True, **flags}],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
        },
        "model": {"type": "BPE", "vocab": {"<end>": 0, "▁": 1, "a": 2}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(described))
    assert data.Tokenizer(folder).encode({"text": "a<end>a a"}).tokens == [1, 2, 0, 2, 1, 2, 0]


def test_rope_scaling_wins_over_rope_parameters(folder):
    both = {
        "rope_parameters": {"rope_type": "default"},
        "rope_scaling": {"type": "linear", "factor": 2},
    }
    (folder / "config.json").write_text(json.dumps(CONFIG | both))
    np.testing.assert_allclose(checkpoint.read_config(folder).frequencies, [0.5, 0.05])


FACTOR = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight"


@pytest.mark.parametrize(
    ("settings", "factors", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"r": "2"}, {}, "r must be a positive whole number"),
        ({"lora_alpha": None}, {}, "lora_alpha must be a positive number"),
        ({"target_modules": 3}, {}, "target_modules are malformed"),
        ({}, {"B": None}, "lacks .*layers.1.mlp.up_proj.lora_B"),
        ({}, {"A": None, "B": None}, "lacks .*layers.1.mlp.up_proj.lora_A"),
        ({}, {"A": np.full((2, 16), np.nan, np.float32)}, "not finite"),
    ],
)
def test_a_faulty_adapter_is_refused(folder, tmp_path, settings, factors, message):
    config = checkpoint.read_config(folder)
    checkpoint.save_adapter(
        model.new_adapter(config, 2, jax.random.key(0)), saved := tmp_path / "a", ""
    )
    path = saved / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    tensors = safetensors.numpy.load_file(path := saved / "adapter_model.safetensors")
    tensors |= {FACTOR.format(side): x for side, x in factors.items()}
    safetensors.numpy.save_file({name: x for name, x in tensors.items() if x is not None}, path)
    with pytest.raises(ValueError, match=message):
        checkpoint.load_adapter(saved, config)
