"""Reads Hugging Face checkpoints, and reads and writes adapters in PEFT's layout."""

import functools
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jaxkern as jk
from models.llama import quantization
from models.llama.architecture import Config
from models.llama.config_file import check_positive, read_json
from models.llama.config_file import read_config as read_config
from models.llama.model import Adapter, Params

_FACTOR = re.compile(r"base_model\.model\.model\.layers\.(\d+)\.([\w.]+)\.lora_([AB])\.weight")
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_IN_FLOAT32 = "A_log", "dt_bias"
# Rotary tables, heads that predict further tokens, and the shapes of packed weights.
_UNUSED = re.compile(r"inv_freq$|^mtp\.|weight_shape$")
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


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    return {name: read() for name, read in _tensors_in(path).items()}


def _tensors_in(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """A function that reads each tensor, so that a model need not fit in the host's memory."""

    def guarded(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None

    @functools.cache
    def as_bytes() -> dict[str, Any]:
        return dict(safetensors.deserialize(path.read_bytes()))

    def read(name: str) -> np.ndarray:
        if file.get_slice(name).get_dtype() != "F8_E4M3":
            return file.get_tensor(name)
        stored = as_bytes().pop(name)  # The library has no NumPy dtype for these.
        return np.frombuffer(stored["data"], jnp.float8_e4m3fn).reshape(stored["shape"])

    file = guarded(safetensors.safe_open, path, "numpy")
    return {name: functools.partial(guarded, read, name) for name in file.offset_keys()}


def read_params(folder: Path, config: Config, dtype: Any, format: str | None = None) -> Params:
    """With a `format`, the projections and the experts are quantised, one layer's at a time."""
    settings = read_json(folder / "config.json")
    scheme = quantization.scheme_of(folder / "config.json", settings.get("quantization_config"))
    if scheme and format:
        raise ValueError(f"{folder} is quantised already, as {scheme.format}")
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    files = set(index["weight_map"].values()) if index else {"model.safetensors"}
    tensors = {name: x for file in sorted(files) for name, x in _tensors_in(folder / file).items()}

    def take_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in tensors or (x := tensors.pop(name)()).shape != shape:
            raise ValueError(f"{folder} has no {name} of shape {shape}, as config.json asks")
        return x

    def take(name: str, shape: tuple[int, ...]) -> Any:
        """An array, or the arrays of a quantised weight."""
        layer, _, stacked = name.rpartition(".experts.")
        if name not in tensors and stacked in _EXPERT_PARTS:  # Each expert may be stored alone.
            parts = _EXPERT_PARTS[stacked]
            names = [
                f"{layer}.experts.{i}.{part}.weight" for i in range(shape[0]) for part in parts
            ]
            pieces = [take(n, (shape[1] // len(parts), shape[2])) for n in names]
            return _joined(name, lambda x: np.stack(x).reshape(shape[0], -1, x[0].shape[1]), pieces)
        stored = scheme and quantization.read(
            scheme, name, shape, tensors.__contains__, take_tensor
        )
        return stored or take_tensor(name, shape).astype(
            np.float32 if name.endswith(_IN_FLOAT32) else dtype
        )

    def weight(name: str, shape: tuple[int, ...]) -> Any:
        x = take(name, shape)
        if scheme and isinstance(x, quantization.Stored):
            return quantization.weight_of(scheme, x, dtype)
        if format and "_proj" in name and not name.endswith(".bias"):
            return jk.quantize(x.swapaxes(-1, -2), format)
        return jnp.asarray(x.swapaxes(-1, -2) if ".experts." in name else x)

    table = config.vocabulary, config.width
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (config.width,)}
    is_tied = settings.get("tie_word_embeddings")
    if is_tied and "lm_head.weight" in tensors and "model.embed_tokens.weight" not in tensors:
        tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
    if "lm_head.weight" in tensors or not is_tied:
        shapes["lm_head.weight"] = table
    params: Params = {name: weight(name, shape) for name, shape in shapes.items()}
    params = {
        name: x.dequantize().T if isinstance(x, jk.Quantized) else x for name, x in params.items()
    }

    shapes = config.shapes
    for name, shape in config.projections.items():
        if f"model.layers.{config.layers_with(name)[0]}.{name}.bias" in tensors:
            shapes[f"{name}.bias"] = shape[:1]
    params["layers"] = {}
    for name, shape in shapes.items():
        layers = [weight(f"model.layers.{i}.{name}", shape) for i in config.layers_with(name)]
        params["layers"][name] = _joined(name, jnp.stack, layers)
    if left := [name for name in tensors if not _UNUSED.search(name)]:
        raise ValueError(f"{folder} has {left[0]}, which the model of its config.json has not")
    return params


def _joined(name: str, join: Callable[[Any], Any], weights: list[Any]) -> Any:
    if len(set(map(jax.tree.structure, weights))) > 1:
        raise ValueError(f"only some of the weights of {name} are quantised")
    return jax.tree.map(lambda *x: join(x), *weights)


def save_adapter(adapter: Adapter, folder: Path, model: str, config: Config | None = None) -> None:
    """Creates `folder` atomically. A model whose layers differ needs its `config`."""
    tensors = {
        f"base_model.model.model.layers.{i}.{name}.lora_{side}.weight": np.ascontiguousarray(x)
        for name, pair in adapter.factors.items()
        for side, stack in zip("AB", pair, strict=True)
        for i, x in zip(
            config.layers_with(name) if config else range(len(stack)),
            np.asarray(stack),
            strict=True,
        )
    }
    rank = next(iter(adapter.factors.values()))[0].shape[1]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": [name.partition(".")[2] for name in adapter.factors],
    }
    files = {
        "adapter_model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
        "adapter_config.json": json.dumps(settings, indent=2).encode(),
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
            for module in (
                f"model.layers.{i}.{name}"
                for name in model.projections
                if i in model.layers_with(name)
            ):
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
    check_positive(folder / "adapter_config.json", config, int, "r")
    check_positive(folder / "adapter_config.json", config, int | float, "lora_alpha")
    rank, stacks = config["r"], {}
    tensors = _read_tensors(folder / "adapter_model.safetensors")
    for name, x in tensors.items():
        match = _FACTOR.fullmatch(name)
        if (
            not match
            or match[2] not in model.projections
            or int(match[1]) not in model.layers_with(match[2])
        ):
            raise ValueError(f"{folder} has {name}, which is no factor of this model's projections")
        (outputs, inputs), layers = model.projections[match[2]], model.layers_with(match[2])
        if match[2] not in stacks:  # Layers that the adapter leaves out stay as they are.
            shapes = (len(layers), rank, inputs), (len(layers), outputs, rank)
            stacks[match[2]] = [np.zeros(shape, np.float32) for shape in shapes]
        place = stacks[match[2]]["AB".index(match[3])][layers.index(int(match[1]))]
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
