"""Checks of what users pass to `Module` and `elementwise`."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from jaxkern._authoring import launch, outline
from jaxkern._authoring.source import Source
from jaxkern._primitive import arguments


def text(who: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{who}: {name} must be a string, got {type(value).__name__}")
    return value


def several(value: Any) -> list[Any]:
    """A lone string or path is a list of one, and not of its characters."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def optional_callable(who: str, name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{who}: {name} must be a function, got {type(value).__name__}")
    return value


def compiler_flags(
    who: str, include_dirs: Iterable[Any], options: Iterable[str]
) -> tuple[list[Path], list[str]]:
    """Folders of headers, with those among the options, and the other options."""
    folders, flags = several(include_dirs), []
    for option in several(options):
        if folder := re.fullmatch(r"(?:-I|--include-path=)\s*(.+)", text(who, "options", option)):
            folders.append(folder[1])
        else:
            flags.append(option)
    for path in folders:
        if not Path(path).is_dir():
            raise ValueError(f"{who}: include_dirs must be folders, and {path} is not one")
    return [Path(path).resolve() for path in folders], flags


def function(source: Source, name: str, *, is_kernel: bool) -> outline.Declaration | None:
    """The declaration of `name`, or None if only the compiler can tell."""
    if not re.fullmatch(r"(\w+::)*\w+", name):
        raise ValueError(f"{name!r} is not the name of a C++ function")
    last = name.rpartition("::")[2]
    functions = [d for d in source.declarations if d.parameters is not None]
    alike = [d for d in functions if d.is_kernel == is_kernel]
    if found := [d for d in alike if d.name == last]:
        return found[-1]
    others = [d for d in source.declarations if d.parameters is None]
    if any(re.search(rf"\b{last}\b|##", d.code) for d in others):  # A macro may declare it.
        return None
    kind = "__global__ kernel" if is_kernel else "__device__ function"
    if any(d.name == last for d in functions):
        if is_kernel and any("__global__" in d.code for d in others):
            return None
        maker = "jk.elementwise" if is_kernel else "jk.Module"
        raise ValueError(f"{name} is not a {kind}; {maker} may be what you want")
    names = ", ".join(dict.fromkeys(str(d.name) for d in alike)) or "none"
    raise ValueError(f"the source has no {kind} named {name}; it has {names}")


def operand(who: str, name: str, value: Any) -> jax.Array:
    x = arguments.array(who, name, value)
    try:
        launch.cpp_type(x.dtype)
    except TypeError as error:
        raise TypeError(f"{who}: {name}: {error}") from None
    return x
