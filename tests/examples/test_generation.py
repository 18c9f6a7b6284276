"""The examples that sample text, on a tiny checkpoint."""

import bench_decoding
import generate
import grpo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import tiny_llama
from support.tiny_llama import WORDS, textbook_logits
from training import data, generation

folder = tiny_llama.folder


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.on_cpu
def test_greedy_replies_to_unequal_prompts_are_those_of_the_model(folder, capsys):
    prompts = ["ping", "tick tock " * 10]
    options = f"--model {folder} --temperature 0 --tokens 11".split()
    replies = generate.main([*prompts, *options])

    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tokenizer = data.Tokenizer(folder)
    for prompt, reply in zip(map(tokenizer.prompt, prompts), replies, strict=True):
        likeliest = textbook_logits(tensors, prompt + reply)[len(prompt) - 1 :].argmax(-1).tolist()
        assert reply == likeliest[:-1]
        assert len(reply) == 11 or WORDS[likeliest[-1]] == "<end>"
    assert any(replies)
    assert tokenizer.decode(replies[0]) in capsys.readouterr().out


@pytest.mark.on_cpu
def test_the_two_sides_of_the_decoding_benchmark_compute_the_same_step():
    config, tokens = bench_decoding.MODELS["tiny"], jnp.array([3, 7])
    found = []
    for side in bench_decoding.Ours(config, 2), bench_decoding.Plain(config, 2):
        weights, cache = side.operands()
        found.append(np.float32(jax.jit(side.step)(weights, tokens, cache)[0]))
    assert np.linalg.norm(found[0] - found[1]) < 0.02 * np.linalg.norm(found[1])


def count_up(weights, tokens, goes_on, cache):
    return 50 * jax.nn.one_hot(tokens + 1, 40), cache


def test_each_sequence_ends_at_its_stop_token_and_the_loop_with_the_last():
    logits = 50 * jax.nn.one_hot(jnp.array([10, 2]), 40)
    drawn = generation.sample(count_up, None, logits, (), jax.random.key(0), 30, {12})
    assert drawn.tokens.shape == (2, 2 * generation.BURST)
    found = [x[is_real].tolist() for x, is_real in zip(drawn.tokens, drawn.is_real, strict=True)]
    assert found == [[10, 11, 12], list(range(2, 13))]


@pytest.mark.on_cpu
def test_grpo_raises_the_reward_and_its_sampler_agrees_with_its_trainer(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(grpo, "draw_task", lambda rng: ("ping " * rng.integers(1, 4), 0))
    monkeypatch.setattr(grpo, "reward", lambda reply, _: float(reply.startswith("pong")))
    options = f"--model {folder} --steps 25 --learning-rate 2e-2 --output {tmp_path}/reward.png"
    rewards, gaps = grpo.main(options.split())
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.4
    assert max(gaps) < 1e-4
    assert (tmp_path / "reward.png").stat().st_size > 0


@pytest.mark.parametrize(
    ("reply", "expected"), [("7.", 1), ("3 + 4 = 7", 1), ("17", 0), ("7 or 8", 0)]
)
def test_the_reward_checks_the_answer(reply, expected):
    assert grpo.reward(reply, 7) == expected
