"""Libraries' own models give the same loss and gradients, with their costly parts rewritten."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support.accelerated import assert_same, rewrites
from support.spellings import Draw

import jaxkern as jk
from jaxkern.testing._compare import assert_close

pytestmark = pytest.mark.on_cpu

TOKENS = np.random.default_rng(0).integers(1, 64, (4, 16), np.int32)
SEGMENTS = np.tile(np.repeat(np.int32([1, 2, 0]), [6, 7, 3]), (4, 1))
POSITIONS = np.tile(np.arange(16, dtype=np.int32), (4, 1))
MASK = (SEGMENTS > 0)[:, None] & np.tri(16, dtype=bool)
TRANSFORMER = {"dot_product_attention", "linear_cross_entropy", "rms_norm"}


def next_token_loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()


def random_like(shapes):
    draw = Draw(0)
    return jax.tree.map(lambda x: draw.normal(*x.shape) / 8 + (x.ndim == 1), shapes)


def check(loss, shapes, ops):
    params = random_like(shapes)
    assert set(rewrites(loss, params)) >= ops
    assert_same(loss, params)


def tunix_qwen3(**changes):
    from tunix.models.qwen3 import model

    sizes = {"num_layers": 1, "vocab_size": 64, "embed_dim": 32, "hidden_dim": 16, "head_dim": 8}
    dtypes = {"dtype": jnp.float32, "param_dtype": jnp.float32}
    config = dataclasses.replace(model.ModelConfig.qwen3_0p6b(), **sizes, **dtypes, **changes)
    return model.Qwen3(config, rngs=nnx.Rngs(0))


def test_tunix_qwen3_with_experts():
    graph, state = nnx.split(tunix_qwen3(num_experts=4, num_experts_per_tok=2))

    def loss(state):
        return next_token_loss(nnx.merge(graph, state)(TOKENS, POSITIONS, None, MASK)[0])

    check(loss, state, TRANSFORMER | {"moe"})


def test_tunix_trainer():
    from tunix.sft import peft_trainer

    batch = {"input_tokens": TOKENS, "input_mask": SEGMENTS > 0}
    batch |= {"positions": POSITIONS, "attention_mask": MASK}

    def trained(wrap):
        config = peft_trainer.TrainingConfig(eval_every_n_steps=10, max_steps=2)
        trainer = peft_trainer.PeftTrainer(model := tunix_qwen3(), optax.sgd(0.1), config)
        assert set(rewrites(trainer.loss_fn, model, *batch.values())) >= TRANSFORMER
        trainer.with_loss_fn(wrap(trainer.loss_fn))
        trainer.train([batch, batch])
        changes = jax.tree.map(jnp.subtract, nnx.state(model), nnx.state(tunix_qwen3()))
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(changes)])

    expected = trained(lambda loss: loss)
    assert abs(expected).max() > 0
    assert_close(trained(jk.accelerate), expected, 1e-3)


def test_gemma3():
    from gemma.gm.nn._gemma import Gemma3_1B

    sizes = {"num_embed": 64, "embed_dim": 32, "hidden_dim": 16, "sliding_window_size": 4}
    kinds = Gemma3_1B.config.attention_types[4:6]
    config = dataclasses.replace(Gemma3_1B.config, attention_types=kinds, **sizes)
    model = Gemma3_1B(config=config, dtype=jnp.float32)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), TOKENS))
    tokens = TOKENS * (SEGMENTS > 0)
    check(lambda params: next_token_loss(model.apply(params, tokens).logits), shapes, TRANSFORMER)


def keras_qwen35():
    from keras_hub.src.models.qwen3_5.qwen3_5_backbone import Qwen3_5Backbone

    kinds = ["linear_attention", "full_attention"]
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return Qwen3_5Backbone(64, 2, 4, 2, 16, 32, 16, layer_types=kinds, **heads)


def keras_qwen3_moe():
    from keras_hub.src.models.qwen3_moe.qwen3_moe_backbone import Qwen3MoeBackbone

    return Qwen3MoeBackbone(64, 1, 4, 2, 32, 16, 16, num_experts=4, top_k=2, head_dim=8)


@pytest.mark.parametrize(
    ("build", "ops"),
    [(keras_qwen35, {"gated_delta_rule", "causal_conv1d"}), (keras_qwen3_moe, {"moe"})],
)
def test_keras_hub(build, ops):
    model = build()
    fixed = [x.value for x in model.non_trainable_variables]
    inputs = {"token_ids": TOKENS, "padding_mask": np.sign(SEGMENTS)}

    def loss(params):
        return next_token_loss(model.stateless_call(params, fixed, inputs)[0] @ params[0].T)

    check(loss, [x.value for x in model.trainable_variables], TRANSFORMER | ops)


def test_mamba2():
    from mamba2_jax import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 16, "state_size": 8, "head_dim": 8, "chunk_size": 4}
    config = Mamba2Config(vocab_size=64, num_hidden_layers=1, **sizes)
    graph, state, rest = nnx.split(Mamba2ForCausalLM(config, rngs=nnx.Rngs(0)), nnx.Param, ...)

    def loss(state):
        return next_token_loss(nnx.merge(graph, state, rest)(TOKENS)["logits"])

    check(loss, state, {"linear_attention", "linear_cross_entropy"})


MAXTEXT = """run_name=test enable_checkpointing=false skip_jax_distributed_system=true hardware=cpu
log_config=false override_model_config=true attention=dot_product megablox=false dtype=float32
per_device_batch_size=1 max_target_length=16 max_prefill_predict_length=8 vocab_size=64 head_dim=16
base_emb_dim=32 base_mlp_dim=16 base_moe_mlp_dim=16 num_experts=8 num_experts_per_tok=2
base_num_query_heads=4 base_num_kv_heads=2 dataset_type=synthetic"""
QWEN3_NEXT = """model_name=qwen3-next-80b-a3b base_num_decoder_layers=4 gdn_chunk_size=8
gdn_key_head_dim=8 gdn_value_head_dim=8 gdn_num_key_heads=2 gdn_num_value_heads=4"""
GPT_OSS = "model_name=gpt-oss-20b base_num_decoder_layers=2 sliding_window_size=4"


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        (QWEN3_NEXT, TRANSFORMER | {"ragged_dot", "gated_delta_rule"}),
        (f"{GPT_OSS} ici_tensor_parallelism=2", TRANSFORMER | {"ragged_dot"}),
        (f"{GPT_OSS} sparse_matmul=false z_loss_multiplier=0.01", {"moe", "linear_log_probs"}),
    ],
    ids=["qwen3-next", "gpt-oss", "dense gpt-oss"],
)
def test_maxtext_on_four_devices(options, ops, tmp_path):
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train
    from maxtext.utils import maxtext_utils, model_creation_utils

    base = Path(pyconfig.__file__).with_name("base.yml")
    given = *MAXTEXT.split(), *options.split(), f"base_output_directory={tmp_path}"
    config = pyconfig.initialize(["", str(base), *given])
    mesh = maxtext_utils.get_mesh_from_config(config)
    data = {"inputs": TOKENS, "targets": np.roll(TOKENS, -1), "inputs_position": POSITIONS}
    data |= {"inputs_segmentation": SEGMENTS, "targets_segmentation": SEGMENTS}
    assert mesh.size == 4

    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        create = nnx.jit(
            lambda: model_creation_utils.from_config(config, mesh=mesh, rngs=nnx.Rngs(0))
        )
        graph, params, rest = nnx.split(create(), nnx.Param, ...)

        def loss(params):
            model = nnx.merge(graph, params, rest, copy=True)
            return train.loss_fn(model, config, dict(data), None, None)[0]

        check(loss, params, ops)
