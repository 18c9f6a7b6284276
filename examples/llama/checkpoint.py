"""Reads Hugging Face checkpoints, and reads and writes adapters in PEFT's layout."""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from lm import text

from llama.model import LAYER_NORMS, Adapter, Config, Params

_FACTOR = re.compile(r"base_model\.model\.model\.layers\.(\d+)\.([\w.]+)\.lora_([AB])\.weight")
_UNSUPPORTED_IN_ADAPTERS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
)
# The other values of init_lora_weights, such as PiSSA's, also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def locate(model: str) -> Path:
    """The folder of that name, or else the hub's model, downloaded."""
    if Path(model).is_dir():
        return Path(model)
    try:
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    except Exception as error:  # Each version of the hub's client has its own exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder, and the hub did not give it: {reason}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(text.decode(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _check_positive(path: Path, given: dict[str, Any], kind: Any, *names: str) -> None:
    for name in names:
        value: Any = given.get(name)
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if name in given and not (is_number and 0 < value < math.inf):
            expected = "whole number" if kind is int else "number"
            raise ValueError(f"{path}: {name} must be a positive {expected}, got {value!r}")


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def read_config(folder: Path) -> Config:
    given = read_json(path := folder / "config.json")
    for name, wanted in {
        "model_type": "llama",
        "hidden_act": "silu",
        "quantization_config": None,
    }.items():
        if given.get(name, wanted) != wanted:
            raise ValueError(f"{path}: {name} must be {wanted}, got {given[name]}")
    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    _check_positive(path, given, int, *sizes, "num_attention_heads")
    optional = {name: value for name, value in given.items() if value is not None}
    _check_positive(path, optional, int, "head_dim", "num_key_value_heads")
    _check_positive(path, optional, int | float, "rms_norm_eps", "rope_theta")
    try:
        heads = given["num_attention_heads"]
        head_dim = given.get("head_dim") or given["hidden_size"] // heads
        return Config(
            vocabulary=given["vocab_size"],
            width=given["hidden_size"],
            mlp_width=given["intermediate_size"],
            layers=given["num_hidden_layers"],
            heads=heads,
            key_heads=given.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            eps=given.get("rms_norm_eps", 1e-6),
            frequencies=tuple(_frequencies(given, head_dim).tolist()),
        )
    except KeyError as error:
        raise ValueError(f"{path} has no {error}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"{path}: the rotary embedding's settings are malformed: {error}"
        ) from None


def _frequencies(given: dict[str, Any], head_dim: int) -> np.ndarray:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or given.get("rope_theta") or 10_000
    plain = float(theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # Frequencies with too few periods in the original context are lowered.
            turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            return plain * np.interp(turns, bounds, (1 / rope["factor"], 1))
        case other:
            raise ValueError(f"the rotary embedding must be default, linear or llama3, got {other}")


def read_params(folder: Path, config: Config, dtype: Any) -> Params:
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    files = set(index["weight_map"].values()) if index else {"model.safetensors"}
    tensors = {
        name: x for file in sorted(files) for name, x in _read_tensors(folder / file).items()
    }

    def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in tensors or tensors[name].shape != shape:
            raise ValueError(f"{folder} has no {name} of shape {shape}, as config.json asks")
        return tensors.pop(name).astype(dtype)

    table = config.vocabulary, config.width
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (config.width,)}
    if "lm_head.weight" in tensors or not read_json(folder / "config.json").get(
        "tie_word_embeddings"
    ):
        shapes["lm_head.weight"] = table
    params: Params = {name: jnp.asarray(take(name, shape)) for name, shape in shapes.items()}

    shapes = {f"{name}.weight": (config.width,) for name in LAYER_NORMS}
    for name, shape in config.projections.items():
        shapes[f"{name}.weight"] = shape
        if f"model.layers.0.{name}.bias" in tensors:
            shapes[f"{name}.bias"] = shape[:1]
    params["layers"] = {
        name: jnp.asarray(
            np.stack([take(f"model.layers.{i}.{name}", shape) for i in range(config.layers)])
        )
        for name, shape in shapes.items()
    }
    if left := [name for name in tensors if not name.endswith("inv_freq")]:
        raise ValueError(f"{folder} has {left[0]}, which the Llama of its config.json has not")
    return params


def save_adapter(adapter: Adapter, folder: Path, model: str) -> None:
    """Creates `folder` atomically."""
    tensors = {
        f"base_model.model.model.layers.{i}.{name}.lora_{side}.weight": np.ascontiguousarray(x)
        for name, pair in adapter.factors.items()
        for side, stack in zip("AB", pair, strict=True)
        for i, x in enumerate(np.asarray(stack))
    }
    rank = next(iter(adapter.factors.values()))[0].shape[1]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": [name.partition(".")[2] for name in adapter.factors],
    }
    files = {
        "adapter_model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
        "adapter_config.json": json.dumps(config, indent=2).encode(),
    }
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".adapter") as scratch:
        (staged := Path(scratch, "adapter")).mkdir()
        for name, data in files.items():
            with open(staged / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        staged.rename(folder)  # Fails if something is in it.


def _expected_factors(config: dict[str, Any], model: Config, present: Iterable[str]) -> set[str]:
    """Both factors of each projection that has one, or that the adapter's config targets."""
    prefix = "base_model.model."
    adapted = {name.removeprefix(prefix).rpartition(".lora_")[0] for name in present}

    def matches(patterns: Any, module: str) -> bool:
        if isinstance(patterns, str):
            return patterns == "all-linear" or bool(re.fullmatch(patterns, module))
        return any(f".{module}".endswith(f".{pattern}") for pattern in patterns or ())

    chosen = config.get("layers_to_transform")
    try:
        for i in range(model.layers) if chosen in (None, []) else np.ravel(chosen):
            for module in (f"model.layers.{i}.{name}" for name in model.projections):
                is_excluded = matches(config.get("exclude_modules"), module)
                if matches(config.get("target_modules"), module) and not is_excluded:
                    adapted.add(module)
    except (TypeError, re.error) as error:
        raise ValueError(f"the adapter's target_modules are malformed: {error}") from None
    return {f"{prefix}{module}.lora_{side}.weight" for module in adapted for side in "AB"}


def load_adapter(folder: Path, model: Config) -> Adapter:
    config = read_json(folder / "adapter_config.json")
    if config.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
        raise ValueError(f"{folder} is no LoRA adapter with an r and a lora_alpha")
    if unsupported := [name for name in _UNSUPPORTED_IN_ADAPTERS if config.get(name)]:
        raise ValueError(f"{folder} uses {unsupported[0]}, which this example has not")
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
        raise ValueError(
            f"{folder} has init_lora_weights={init!r}, which changes the base weights; convert it "
            "to a plain LoRA adapter with PEFT's save_pretrained"
        )
    _check_positive(folder / "adapter_config.json", config, int, "r")
    _check_positive(folder / "adapter_config.json", config, int | float, "lora_alpha")
    rank, stacks = config["r"], {}
    tensors = _read_tensors(folder / "adapter_model.safetensors")
    for name, x in tensors.items():
        match = _FACTOR.fullmatch(name)
        if not match or match[2] not in model.projections or int(match[1]) >= model.layers:
            raise ValueError(f"{folder} has {name}, which is no factor of this model's projections")
        outputs, inputs = model.projections[match[2]]
        if match[2] not in stacks:  # Layers that the adapter leaves out stay as they are.
            shapes = (model.layers, rank, inputs), (model.layers, outputs, rank)
            stacks[match[2]] = [np.zeros(shape, np.float32) for shape in shapes]
        place = stacks[match[2]]["AB".index(match[3])][int(match[1])]
        if x.shape != place.shape:
            raise ValueError(f"{folder}: {name} is {x.shape}, but this model needs {place.shape}")
        place[...] = x
        if not np.isfinite(place).all():
            raise ValueError(f"{folder}: {name} has values that are not finite")
    if not stacks:
        raise ValueError(f"{folder} has no factors")
    if missing := sorted(_expected_factors(config, model, tensors) - tensors.keys()):
        raise ValueError(f"{folder} lacks {missing[0]}")
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Adapter(
        {name: (jnp.asarray(a), jnp.asarray(b)) for name, (a, b) in stacks.items()}, scale
    )
