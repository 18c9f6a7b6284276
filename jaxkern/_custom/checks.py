"""Checks of what users pass to `Module` and `elementwise`."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from jaxkern._jit import launch, outline
from jaxkern._jit.source import Source
from jaxkern._primitive import arguments


def text(caller: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{caller}: {name} must be a string, got {type(value).__name__}")
    return value


def as_list(value: Any) -> list[Any]:
    """A single string or path becomes a list of one item, not a list of its characters."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def optional_callable(caller: str, name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{caller}: {name} must be a function, got {type(value).__name__}")
    return value


def compiler_flags(
    caller: str, include_dirs: Iterable[Any], options: Iterable[str]
) -> tuple[list[Path], list[str]]:
    """The include folders, those given as options too, and the remaining options."""
    folders, flags = as_list(include_dirs), []
    for option in as_list(options):
        if folder := re.fullmatch(
            r"(?:-I|--include-path=)\s*(.+)", text(caller, "options", option)
        ):
            folders.append(folder[1])
        else:
            flags.append(option)
    for path in folders:
        if not Path(path).is_dir():
            raise ValueError(f"{caller}: include_dirs must be folders, and {path} is not one")
    return [Path(path).resolve() for path in folders], flags


def function(source: Source, name: str, *, is_kernel: bool) -> outline.Declaration | None:
    """The declaration of `name`, or None if only the compiler can tell."""
    if not re.fullmatch(r"(\w+::)*\w+", name):
        raise ValueError(f"{name!r} is not the name of a C++ function")
    last = name.rpartition("::")[2]
    functions = [d for d in source.declarations if d.parameters is not None]
    same_kind = [d for d in functions if d.is_kernel == is_kernel]
    if matches := [d for d in same_kind if d.name == last]:
        return matches[-1]
    others = [d for d in source.declarations if d.parameters is None]
    if any(re.search(rf"\b{last}\b|##", d.code) for d in others):  # A macro may declare it.
        return None
    kind = "__global__ kernel" if is_kernel else "__device__ function"
    if any(d.name == last for d in functions):
        if is_kernel and any("__global__" in d.code for d in others):
            return None
        alternative = "jk.elementwise" if is_kernel else "jk.Module"
        raise ValueError(f"{name} is not a {kind}; {alternative} may be what you want")
    names = ", ".join(dict.fromkeys(str(d.name) for d in same_kind)) or "none"
    raise ValueError(f"the source has no {kind} named {name}; it has {names}")


def operand(caller: str, name: str, value: Any) -> jax.Array:
    x = arguments.array(caller, name, value)
    try:
        launch.cpp_type(x.dtype)
    except TypeError as error:
        raise TypeError(f"{caller}: {name}: {error}") from None
    return x
