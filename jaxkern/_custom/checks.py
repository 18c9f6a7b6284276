"""Checks of what users pass to `Module` and `elementwise`."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import jax

from jaxkern._jit import launch
from jaxkern._jit.cpp import outline
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive import arguments

Kind = Literal["kernel", "device", "host"]
_KINDS = {"kernel": "__global__ kernel", "device": "__device__ function", "host": "host function"}
_SPELLINGS = {
    **dict.fromkeys(("-D", "--define-macro"), "-D"),
    **dict.fromkeys(("-U", "--undefine-macro"), "-U"),
    **dict.fromkeys(("-I", "--include-path"), "-I"),
    **dict.fromkeys(("-include", "--pre-include"), "--pre-include="),
}
# The value may also be the next option.
_WITH_A_VALUE = re.compile(
    rf"(?:(?P<short>-[DUI])|(?P<long>{'|'.join(_SPELLINGS)})\b)[=\s]*(?P<value>.*)", re.DOTALL
)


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
    """The include folders, those given as options too, and the other options in one spelling."""
    folders, flags = as_list(include_dirs), []
    words = (text(caller, "options", option).strip() for option in as_list(options))
    for word in words:
        if parts := _WITH_A_VALUE.fullmatch(word):
            value = parts["value"] or next(words, "")
            if not value:
                raise ValueError(f"{caller}: the option {word} needs a value")
            word = _SPELLINGS[parts["long"] or parts["short"]] + value
        if word.startswith("-I"):
            folders.append(word.removeprefix("-I"))
        else:
            flags.append(word)
    for path in folders:
        if not Path(path).is_dir():
            raise ValueError(f"{caller}: include_dirs must be folders, and {path} is not one")
    return [Path(path).resolve() for path in folders], flags


def function(source: Source, name: str, kind: Kind) -> outline.Declaration | None:
    """The declaration of `name`, or None if only the compiler can tell."""
    if not re.fullmatch(r"(\w+::)*\w+", name):
        raise ValueError(f"{name!r} is not the name of a C++ function")
    *scope, last = name.split("::")
    functions = [d for d in source.declarations if d.parameters is not None]
    same_kind = [d for d in functions if _is_of_kind(d, kind)]
    if matches := [d for d in same_kind if last in d.names]:
        chosen = [d for d in matches if list(d.scope) == scope] or matches
        # A specialisation has no parameters of its own to fill in, and conditions may hide any.
        primary = next(
            (d for d in reversed(chosen) if "template<>" not in d.head.replace(" ", "")), chosen[-1]
        )
        if kind == "host" and any(re.search(r"\bTensor\b", p) for p in primary.parameters or ()):
            raise ValueError(
                f"{name} takes PyTorch's tensors, and jaxkern passes pointers. Use module.kernel "
                "on the kernel that it launches, or add a launcher that takes pointers"
            )
        return primary
    others = [d for d in source.declarations if d.parameters is None]
    if any(last in d.names or any(last in m.names for m in d.methods) for d in others):
        return None
    if found := next((d for d in functions if last in d.names), None):
        if found.is_kernel:
            alternative = "jk.Module's kernel"
        else:
            alternative = "jk.elementwise" if found.is_for_device else "jk.Module's function"
        raise ValueError(f"{name} is not a {_KINDS[kind]}; {alternative} may be what you want")
    if any(
        re.search(rf"\b{last}\b|##", macro.body) or macro.name == last for macro in source.macros
    ):
        return None
    names = list(dict.fromkeys(d.names[0] for d in same_kind))
    listed = ", ".join(difflib.get_close_matches(last, names, 20, 0) if len(names) > 20 else names)
    raise ValueError(f"the source has no {_KINDS[kind]} named {name}; it has {listed or 'none'}")


def _is_of_kind(function: outline.Declaration, kind: Kind) -> bool:
    """A function with no qualifier may run on either side."""
    if kind == "host" and function.is_for_device:
        return "__host__" in function.head
    return function.is_kernel == (kind == "kernel")


def operand(caller: str, name: str, value: Any) -> jax.Array:
    x = arguments.array(caller, name, value)
    try:
        launch.cpp_type(x.dtype)
    except TypeError as error:
        raise TypeError(f"{caller}: {name}: {error}") from None
    return x
