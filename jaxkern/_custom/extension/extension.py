"""`jk.load_extension`: a PyTorch extension's functions as JAX functions."""

import collections
import enum
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxkern._custom import checks
from jaxkern._custom.extension import parameters, wrapper
from jaxkern._custom.extension.attached_rule import AttachedRule
from jaxkern._custom.extension.host_build import HostProgram
from jaxkern._custom.extension.parameters import Overload
from jaxkern._jit import emulator
from jaxkern._jit.compiler import CompileError, Unsupported
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive import arguments, named, static

_PATH = str | os.PathLike[str]
# What PyTorch's own build defines, or an extension's setup.py nearly always does.
_MACROS = "JAXKERN_EXTENSION", "WITH_CUDA", "TORCH_VERSION_MAJOR=2", "TORCH_VERSION_MINOR=8"
# nvcc's other options are about its own steps, or the host's compiler.
_CHANGES_A_KERNEL = re.compile(r"--?(use_fast_math|(fmad|ftz|prec-div|prec-sqrt|pre-include)=.*)")


def load_extension(
    sources: _PATH | Iterable[_PATH],
    include_dirs: Iterable[_PATH] = (),
    options: Iterable[str] = (),
    *,
    stack_bytes: int = 4096,
) -> Any:
    """The functions that a PyTorch extension binds, as JAX functions. PyTorch is not needed.

    It is native code, and has no sandbox. Tensors are JAX arrays, and other arguments are static. A
    call returns the function's own results, and then each argument that it wrote. One comes bare.

    Args:
      sources: the extension's C++ and CUDA files.
      include_dirs: folders of headers that they include. Their own folders are searched too.
      options: the extension's flags for nvcc. Macros and those of fast math are used.
      stack_bytes: as for `Module.kernel`.

    Returns:
      An object with an attribute for each function, enum and constant.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "twice.cu")
    >>> _ = path.write_text('''
    ...     #include <torch/extension.h>
    ...     __global__ void kernel(float* x) { x[threadIdx.x] *= 2; }
    ...     void twice(torch::Tensor x) { kernel<<<1, x.numel()>>>(x.data_ptr<float>()); }
    ...     PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }''')
    >>> jk.load_extension([path]).twice(jnp.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """
    caller = "load_extension"
    paths = list(dict.fromkeys(Path(path).resolve() for path in checks.as_list(sources)))
    if not paths or not all(path.is_file() for path in paths):
        found = next((f"{path} is not one" for path in paths if not path.is_file()), "got none")
        raise ValueError(f"{caller}: sources must be one or more files, and {found}")
    stack_bytes = arguments.count(caller, "stack_bytes", stack_bytes, minimum=0, maximum=2**31)
    folders, flags = checks.compiler_flags(caller, include_dirs, options)
    folders = list(dict.fromkeys([*folders, *(path.parent for path in paths)]))
    flags = [x for x in flags if emulator.is_macro(x) or _CHANGES_A_KERNEL.fullmatch(x)]
    given = {re.split("=", flag[2:])[0] for flag in flags}
    flags = [f"-D{macro}" for macro in _MACROS if macro.partition("=")[0] not in given] + flags
    try:
        program = HostProgram([Source.of_file(path, folders, flags) for path in paths])
    except Unsupported as reason:
        raise RuntimeError(f"{caller}: its host code cannot be compiled, since {reason}") from None
    return Extension(program, stack_bytes)


class Extension:
    def __init__(self, program: HostProgram, stack_bytes: int) -> None:
        with wrapper.started(program) as connection:
            reported = collections.defaultdict[str, list[Any]](list)
            for request in connection.bindings():
                reported[request.name].append(request.arguments)
        schemas = {
            text.partition("(")[0].rpartition(":")[2]: text for (text,) in reported["schema"]
        }
        overloads = collections.defaultdict[str, list[Overload]](list)
        for index, (name, kinds, keywords) in enumerate(reported["function"]):
            schema = schemas.get(name.partition("(")[0].rpartition(":")[2], "")
            keywords = parameters.constant(keywords) or parameters.keywords_in(schema)
            overloads[parameters.name_in(name)].append(Overload(index, kinds, keywords))
        enums = collections.defaultdict[str, dict[str, int]](dict)
        for name, member, value in reported["enum"]:
            enums[name][member] = value

        unbound = {
            name: text for unit in program.units.values() for name, text in unit.unbound.items()
        }
        if not overloads:
            reason = next(iter(unbound.values()), "PYBIND11_MODULE or TORCH_LIBRARY must be in one")
            raise ValueError(f"load_extension: the sources bind no function for CUDA; {reason}")
        vars(self).update(
            {name: functools.partial(_refuse, name, text) for name, text in unbound.items()}
            | {name: parameters.constant(value) for name, value in reported["constant"]}
            | {name: enum.IntEnum(name, members) for name, members in enums.items()}  # type: ignore[misc]
            | {name: Function(program, name, own, stack_bytes) for name, own in overloads.items()}
        )

    def __repr__(self) -> str:
        return f"<jaxkern extension with {', '.join(vars(self))}>"


def _refuse(name: str, message: str, *_args: Any, **_kwargs: Any) -> None:
    raise CompileError(f"the binding of {name} does not compile:\n{message}")


class Function:
    """One of an extension's functions."""

    def __init__(
        self, program: HostProgram, name: str, overloads: Sequence[Overload], stack_bytes: int
    ) -> None:
        self._program, self._overloads, self._stack_bytes = program, overloads, stack_bytes
        self._rule: AttachedRule | None = None
        self._jitted = jax.jit(self._trace, static_argnums=(0, 1), inline=True)
        self.__name__ = self.__qualname__ = name

    def __repr__(self) -> str:
        return f"<jaxkern extension function {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        overload, given, words = self._resolve(args, kwargs)
        arrays = [word for word in words if isinstance(word, jax.Array)]
        fixed = overload.index, tuple(None if isinstance(x, jax.Array) else x for x in words)
        if self._rule and arrays:
            results = self._rule(self._jitted, fixed, overload.with_holes(given), arrays)
        else:
            results = self._jitted(*fixed, *arrays)
        return static.unwrapped(results)

    def def_vjp(self, rule: Any = None, *, with_outputs: bool = False) -> Any:
        """Sets reverse mode: `rule(arguments, cotangent)` gives the array arguments' cotangents.

        With `with_outputs` it is `rule(arguments, outputs, cotangent)`, and the outputs are saved.
        """
        if rule is None and with_outputs:
            return functools.partial(self.def_vjp, with_outputs=True)
        checked: Callable[..., Any] | None = checks.optional_callable(
            self.__name__, "the rule", rule
        )
        self._rule = AttachedRule(self.__name__, checked, with_outputs) if checked else None
        return self.def_vjp if rule is None else rule

    def _resolve(self, args: Any, kwargs: Any) -> tuple[Overload, list[Any], list[Any]]:
        """The first overload that takes them, its arguments, and their words."""
        errors = []
        for overload in self._overloads:
            try:
                given = overload.bind(self.__name__, args, kwargs)
                return overload, given, list(overload.words(self.__name__, given))
            except TypeError as error:
                errors.append(error)
        raise errors[0]

    def _trace(self, index: int, words: tuple[Any, ...], *arrays: jax.Array) -> Any:
        widened, errors = set[int](), list[Exception]()
        while True:
            trace = wrapper.Trace(self._program, self.__name__, arrays, widened, self._stack_bytes)
            try:
                results = trace.run(index, words)
            except wrapper.NeedsInt64 as need:
                widened.add(need.position)
                errors += filter(None, [need.error])
            except RuntimeError as error:
                # If a check fails with int64 too, the error for the original dtype is raised.
                raise next((x for x in errors if _place(x) == _place(error)), error) from None
            else:
                results = static.wrapped(results, lambda x: isinstance(x, jax.Array))
                results = named(self.__name__, results)
                return results[0] if len(results) == 1 else tuple(results) or None


def _place(error: Exception) -> str:
    return str(error).partition(", ")[0]
