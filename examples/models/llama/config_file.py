"""Reads the config.json of a Hugging Face checkpoint."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from training import text

from models.llama import quantization
from models.llama.architecture import Config, DeltaNet, Experts, Layer


@dataclasses.dataclass(frozen=True)
class Family:
    """What a `model_type` implies. It has a feature only if `defaults` has that feature's field."""

    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # Fields of Config.


_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_LATE_WINDOW = _WINDOW | {"max_window_layers": 28, "layer_types": None}
_EXPERTS = {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False}
FAMILIES = {
    "llama": Family(),
    "mistral": Family({"sliding_window": 4096}),
    "qwen2": Family(_LATE_WINDOW),
    "qwen3": Family(_LATE_WINDOW | {"head_dim": 128}, {"normalizes_qk": True}),
    "qwen3_moe": Family(_WINDOW | _EXPERTS, {"normalizes_qk": True}),
    "qwen3_next": Family(
        _EXPERTS
        | {"norm_topk_prob": True, "shared_expert_intermediate_size": 512, "head_dim": 256}
        | {"full_attention_interval": 4, "layer_types": None, "partial_rotary_factor": 0.25},
        {"normalizes_qk": True, "gates_attention": True, "norm_offset": 1.0},
    ),
}
_FIXED = {"hidden_act": "silu", "dual_chunk_attention_config": None}
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_DELTA_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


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


def check_positive(path: Path, given: dict[str, Any], kind: Any, *names: str) -> None:
    for name in names:
        value: Any = given.get(name)
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if name in given and not (is_number and 0 < value < math.inf):
            expected = "whole number" if kind is int else "number"
            raise ValueError(f"{path}: {name} must be a positive {expected}, got {value!r}")


def read_config(folder: Path) -> Config:
    given = read_json(path := folder / "config.json")
    if (model_type := str(given.get("model_type", "llama"))) not in FAMILIES:
        *others, last = FAMILIES
        raise ValueError(
            f"{path}: model_type must be {', '.join(others)} or {last}, got {model_type}"
        )
    for name, wanted in _FIXED.items():
        if given.get(name, wanted) != wanted:
            raise ValueError(f"{path}: {name} must be {wanted}, got {given[name]}")
    quantization.scheme_of(path, given.get("quantization_config"))
    family = FAMILIES[model_type]
    given = family.defaults | given
    check_positive(path, given, int, *_SIZES, "num_attention_heads")
    optional = {name: value for name, value in given.items() if value is not None}
    check_positive(path, optional, int, "head_dim", "num_key_value_heads")
    check_positive(path, optional, int | float, "rms_norm_eps", "rope_theta")
    try:
        heads = given["num_attention_heads"]
        head_dim = given.get("head_dim") or given["hidden_size"] // heads
        try:
            frequencies = _frequencies(given, head_dim, family)
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"{path}: the rotary embedding's settings are malformed: {error}"
            ) from None
        return Config(
            vocabulary=given["vocab_size"],
            width=given["hidden_size"],
            mlp_width=given["intermediate_size"],
            layers=given["num_hidden_layers"],
            heads=heads,
            key_heads=given.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            eps=given.get("rms_norm_eps", 1e-6),
            frequencies=tuple(frequencies.tolist()),
            layout=_layout(path, given, family),
            **family.options,
        )
    except KeyError as error:
        raise ValueError(f"{path} has no {error}") from None


def _layout(path: Path, given: dict[str, Any], family: Family) -> tuple[Layer, ...]:
    def size(name: str) -> int:
        check_positive(path, given, int, name)
        return given[name]

    def option(name: str, otherwise: Any = None) -> Any:
        return given[name] if name in family.defaults else otherwise

    layers, kinds = range(given["num_hidden_layers"]), {"full_attention": Layer()}
    types: Any = ["full_attention"] * len(layers)
    if option("use_sliding_window", True) and option("sliding_window") is not None:
        kinds["sliding_attention"] = Layer(window=size("sliding_window"))
        first = option("max_window_layers") and size("max_window_layers")
        types[first:] = ["sliding_attention"] * len(layers[first:])
    if "full_attention_interval" in family.defaults:
        kinds["linear_attention"] = Layer(delta_net=DeltaNet(*map(size, _DELTA_SIZES)))
        interval = size("full_attention_interval")
        types = ["linear_attention" if (i + 1) % interval else "full_attention" for i in layers]
    if (listed := given.get("layer_types")) not in (None, types):
        if "layer_types" not in family.defaults:
            raise ValueError(f"{path}: layer_types cannot be chosen in this kind of model")
        if not isinstance(listed, list) or len(listed) != len(layers):
            raise ValueError(f"{path}: layer_types must be a list with one entry for each layer")
        if others := [kind for kind in listed if str(kind) not in kinds]:
            raise ValueError(f"{path}: layer_types must be {' or '.join(kinds)}, got {others[0]}")
        types = listed
    layout = [kinds[kind] for kind in types]

    if "decoder_sparse_step" in family.defaults:
        has_shared = option("shared_expert_intermediate_size")
        experts = Experts(
            count=size("num_local_experts" if "num_local_experts" in given else "num_experts"),
            top=size("num_experts_per_tok"),
            width=size("moe_intermediate_size"),
            normalizes_gates=bool(given["norm_topk_prob"]),
            shared_width=size("shared_expert_intermediate_size") if has_shared else 0,
        )
        if experts.top > experts.count:
            raise ValueError(f"{path}: num_experts_per_tok is over the {experts.count} experts")
        if not isinstance(dense := given["mlp_only_layers"] or [], list):
            raise ValueError(f"{path}: mlp_only_layers must be a list, got {dense!r}")
        for i in layers:
            if (i + 1) % size("decoder_sparse_step") == 0 and i not in dense:
                layout[i] = dataclasses.replace(layout[i], experts=experts)
    return tuple(layout)


def _frequencies(given: dict[str, Any], head_dim: int, family: Family) -> np.ndarray:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or given.get("rope_theta") or 10_000
    fraction = rope.get("partial_rotary_factor") or given.get("partial_rotary_factor") or 1
    if fraction != 1 and "partial_rotary_factor" not in family.defaults:
        raise ValueError(f"partial_rotary_factor must be 1 in this kind of model, got {fraction}")
    if not 0 < fraction <= 1:
        raise ValueError(f"partial_rotary_factor must be over 0 and at most 1, got {fraction}")
    rotated = int(head_dim * fraction)
    plain = float(theta) ** -(np.arange(0, rotated, 2) / rotated)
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
