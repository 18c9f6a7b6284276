"""Reads weights that a checkpoint holds quantised: compressed-tensors' int4, and block FP8."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxkern as jk

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
_GROUP_SIZES = 32, 64, 128
_FP8_BLOCK = 128


class Scheme(NamedTuple):
    format: str
    group_size: int


class Stored(NamedTuple):
    """Unpacked arrays with the outputs first, as `Quantized.from_parts` takes their transposes."""

    values: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None = None


def scheme_of(path: Path, settings: Any) -> Scheme | None:
    """From the `quantization_config` of the file at `path`."""

    def require(given: Any, name: str, *allowed: Any, default: Any = None) -> Any:
        value = given.get(name, default) if isinstance(given, dict) else given
        if value not in allowed:
            wanted = " or ".join(map(str, allowed))
            raise ValueError(f"{path}: quantization_config's {name} must be {wanted}, got {value}")
        return value

    if settings is None:
        return None
    if require(settings, "quant_method", "compressed-tensors", "fp8") == "fp8":
        require(settings, "fmt", "e4m3", default="e4m3")
        require(settings, "weight_block_size", [_FP8_BLOCK, _FP8_BLOCK])
        return Scheme("fp8", _FP8_BLOCK)
    require(settings, "format", "pack-quantized")
    require(settings, "transform_config", None, {})
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or len(groups) != 1:
        raise ValueError(f"{path}: quantization_config must have one of config_groups")
    (group,) = groups.values()
    require(group, "input_activations", None)
    for name, value in _INT4.items():
        require(group.get("weights"), name, value)
    require(group["weights"], "actorder", None, False, "weight", "static")
    return Scheme("int4", require(group["weights"], "group_size", *_GROUP_SIZES))


def _unpacked(words: np.ndarray, length: int) -> np.ndarray:
    """Each int32 has eight values, from its low bits on, and each value has 8 added."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(words), -1)
    return nibbles[:, :length].astype(np.int8) - 8


def read(
    scheme: Scheme,
    name: str,
    shape: tuple[int, ...],
    has: Callable[[str], bool],
    take: Callable[[str, tuple[int, ...]], np.ndarray],
) -> Stored | None:
    """The `[outputs, inputs]` weight of this name, or None if it is not stored quantised."""
    if not has(f"{name}_scale_inv" if scheme.format == "fp8" else f"{name}_packed"):
        return None
    outputs, inputs = shape
    groups = jk.cdiv(inputs, scheme.group_size)
    if scheme.format == "fp8":
        blocks = jk.cdiv(outputs, _FP8_BLOCK), groups
        return Stored(take(name, shape), take(f"{name}_scale_inv", blocks))
    values = _unpacked(take(f"{name}_packed", (outputs, jk.cdiv(inputs, 8))), inputs)
    scales, zero_points = take(f"{name}_scale", (outputs, groups)), None
    if has(f"{name}_zero_point"):
        words = take(f"{name}_zero_point", (jk.cdiv(outputs, 8), groups))
        zero_points = _unpacked(words.T, outputs).T
    return Stored(values, scales, zero_points)


def weight_of(scheme: Scheme, stored: Stored, dtype: Any) -> jk.Quantized:
    """It is `[..., inputs, outputs]`."""
    values, scales, zero_points = (x if x is None else x.swapaxes(-1, -2) for x in stored)
    assert values is not None and scales is not None
    options = {"dtype": dtype, "group_size": scheme.group_size}
    return jk.Quantized.from_parts(scheme.format, values, scales, zero_points, **options)
