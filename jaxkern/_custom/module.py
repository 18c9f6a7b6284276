"""`jk.Module`: ordinary kernels and host functions as JAX functions."""

import dataclasses
import functools
import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import jax

from jaxkern._custom import checks
from jaxkern._custom.autodiff import derived
from jaxkern._custom.declaration import Constant, Declaration, Extent, declare
from jaxkern._custom.instance import instantiate
from jaxkern._custom.kernel import BoundKernel
from jaxkern._custom.launcher import Launcher, ptxas_figure
from jaxkern._jit.compiler import Unsupported
from jaxkern._jit.cpp.source import Source
from jaxkern._jit.launch import compiler_for
from jaxkern._primitive import settings

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up.

    >>> jk.cdiv(1000, 256)
    4
    """
    return -(-operator.index(a) // operator.index(b))


class Module:
    """CUDA source whose kernels become JAX functions. It is native code, and has no sandbox.

    The source and its headers are read now. A kernel is compiled when it is first called, with only
    the code that it reaches.

    Args:
      source: CUDA C++, of up to 16 MiB with its headers.
      include_dirs: folders of headers that it includes.
      options: flags for NVRTC. The emulator applies macros, and refuses what it cannot follow.

    >>> module = jk.Module('''
    ...     __global__ void twice(const float* x, float* y, int n) {
    ...       int i = blockIdx.x * blockDim.x + threadIdx.x;
    ...       if (i < n) y[i] = 2 * x[i];
    ...     }''')
    >>> twice = module.kernel("twice", "x(n) -> y(n)", grid=lambda d: jk.cdiv(d.n, 256), block=256)
    >>> twice(jnp.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """

    def __init__(
        self,
        source: str,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> None:
        flags = checks.compiler_flags("Module", include_dirs, options)
        self._source = Source.of_text(checks.text("Module", "source", source), *flags)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> Self:
        """A module of the file's text. Quoted includes are also looked for beside the file."""
        module = cls.__new__(cls)
        flags = checks.compiler_flags("Module", include_dirs, options)
        module._source = Source.of_file(Path(path).resolve(), *flags)
        return module

    def kernel(
        self,
        name: str,
        signature: str,
        *,
        grid: Extent,
        block: Extent,
        constants: Mapping[str, Constant] | None = None,
        tune: Sequence[Mapping[str, Constant]] | None = None,
        arguments: str | Sequence[str] | None = None,
        shared_bytes: int | Callable[[Any], int] = 0,
        zeroed: Iterable[str] = (),
        in_place: Mapping[str, str] | None = None,
        reference: Callable[..., Any] | None = None,
        scratch: str = "",
        symbols: Mapping[str, str] | None = None,
        stack_bytes: int | Callable[[Any], int] = 4096,
    ) -> "Kernel":
        """A JAX function that launches the kernel once, however many batch axes its operands have.

        Args:
          name: as in `"scale"`, or `"matmul<T, TILE>"` for a template. `T` is the dtype that the
            operands without a fixed one share.
          signature: one item's operands, as in `"a(m,k), ids(k):int32, alpha() -> c(m-1)"`.
          grid: one item's blocks: an int, up to three, or a function that gives them from an
            object whose attributes are the sizes and constants.
          block: a block's threads, in the same forms.
          constants: numbers that reach the kernel as template arguments or as arguments, where
            they are named there, and else as macros. A call's keywords can change them.
          tune: choices of constants. On a GPU, the fastest for each shape is found and remembered.
          arguments: what the kernel takes, in its own order: operands, expressions of sizes and
            constants, `nullptr`, and structs as `{n, gain}`. By default the inputs, the outputs,
            the scratch, then the sizes as they first appear.
          shared_bytes: the size of `extern __shared__` memory, or a function that gives it.
          zeroed: the outputs and scratch that start as zeros.
          in_place: for an output, the input whose buffer it reuses. JAX's array stays intact.
          reference: one item in plain JAX. It runs where the kernel cannot, and gives the
            derivatives that have no rule.
          scratch: temporary arrays for each item, as in `"partial(n):float32"`.
          symbols: for a `__constant__` or `__device__` variable, the argument that fills it.
          stack_bytes: the least room for each thread of a derived gradient. Its stack sizes
            itself, and says so if it ever needs this.
        """
        declaration = declare(
            self._source,
            checks.text("kernel", "name", name),
            signature,
            constants=constants,
            tune=tune,
            arguments=arguments,
            zeroed=zeroed,
            in_place=in_place,
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            scratch=scratch,
            symbols=symbols,
            stack_bytes=stack_bytes,
        )
        return Kernel(declaration, checks.optional_callable(name, "reference", reference))

    def function(
        self,
        name: str,
        signature: str,
        *,
        constants: Mapping[str, Constant] | None = None,
        arguments: str | Sequence[str] | None = None,
        scratch: str = "",
        zeroed: Iterable[str] = (),
        in_place: Mapping[str, str] | None = None,
        reference: Callable[..., Any] | None = None,
    ) -> "Kernel":
        """A JAX function that calls a host function once for each item, with device pointers.

        The function may launch kernels, and call CUB, Thrust or cuBLAS. nvcc compiles it. One that
        uses no CUDA is an op for the CPU. The arguments are those of `kernel`, and `arguments` may
        also name XLA's `stream`.
        """
        declaration = declare(
            self._source,
            checks.text("function", "name", name),
            signature,
            constants=constants,
            arguments=arguments,
            scratch=scratch,
            zeroed=zeroed,
            in_place=in_place,
            is_host_function=True,
        )
        return Kernel(declaration, checks.optional_callable(name, "reference", reference))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Inspection:
    """How a kernel is compiled and launched for some operands.

    Attributes:
      grid: the grid for one item. The launch holds `items` of them.
      constants: the constants that were chosen.
      shared_bytes: static and dynamic shared memory for each block.
      spill_bytes: each thread's register spill stores.
      tangent_source: the derived kernel for forward mode in all floats, or why there is none.
      gradient_source: the same for reverse mode.
    """

    device: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    items: int
    constants: dict[str, Constant] = dataclasses.field(hash=False)
    registers: int
    shared_bytes: int
    spill_bytes: int
    ptx: str = dataclasses.field(repr=False)
    tangent_source: str = dataclasses.field(default="", repr=False)
    gradient_source: str = dataclasses.field(default="", repr=False)


class Kernel:
    """What `Module.kernel` and `Module.function` return.

    Call it with the inputs, and any sizes or constants by name.
    """

    def __init__(self, declaration: Declaration, reference: Callable[..., Any] | None) -> None:
        self._declaration = declaration
        self._rules: dict[str, Any] = {"reference": reference}
        self.__name__ = self.__qualname__ = declaration.function

    def __repr__(self) -> str:
        return f"<jaxkern kernel {self.__name__}{self._declaration.template_arguments}>"

    def __call__(self, /, *operands: Any, **keywords: Constant) -> Any:
        instance, arrays = instantiate(self._declaration, operands, keywords)
        check = settings.emulator_check.value
        outputs = BoundKernel(instance, **self._rules, emulator_check=check)(*arrays)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def def_jvp(self, rule: _Rule) -> _Rule:
        """Sets one item's forward mode: `rule(primals, tangents)` gives the outputs' tangents."""
        self._rules["jvp"] = checks.optional_callable(self.__name__, "the rule", rule)
        return rule

    @overload
    def def_vjp(self, rule: _Rule, *, with_outputs: bool = False) -> _Rule: ...

    @overload
    def def_vjp(self, *, with_outputs: bool = False) -> Callable[[_Rule], _Rule]: ...

    def def_vjp(self, rule: Any = None, *, with_outputs: bool = False) -> Any:
        """Sets one item's reverse mode: `rule(primals, cotangent)` gives the inputs' cotangents.

        With `with_outputs` it is `rule(primals, outputs, cotangent)`, and the outputs are saved.
        """
        if rule is None and with_outputs:
            return functools.partial(self.def_vjp, with_outputs=True)
        self._rules["vjp"] = checks.optional_callable(self.__name__, "the rule", rule)
        self._rules["vjp_takes_outputs"] = with_outputs
        return self.def_vjp if rule is None else rule

    def inspect(self, /, *operands: Any, **keywords: Constant) -> Inspection:
        """Compiles for this machine's GPU, or for sm_80 if it has none, and reports the result.

        Operands may be `jax.ShapeDtypeStruct`s.
        """
        if self._declaration.is_host_function:
            raise TypeError(f"{self.__name__} is a host function; inspect its kernels")
        instances = []

        def trace(*operands: Any) -> list[jax.Array]:
            instance, arrays = instantiate(self._declaration, operands, keywords)
            instances.append(instance)
            return arrays

        types = jax.eval_shape(trace, *operands)
        shapes = [
            slot.batch_shape(t) for slot, t in zip(self._declaration.inputs, types, strict=True)
        ]
        batch = jax.numpy.broadcast_shapes(*shapes)
        batches = [(1,) * (len(batch) - len(shape)) + shape for shape in shapes] or [()]
        launcher = Launcher(instances[0], "cuda")
        try:
            constants = launcher.choose(batches)
        except Unsupported as reason:
            raise RuntimeError(f"{self.__name__} cannot be inspected, because {reason}") from None
        geometry = instances[0].geometry(constants)
        _, binary = launcher.compile(constants, batches)
        return Inspection(
            compiler_for("cuda").device,
            geometry.grid,
            geometry.block,
            math.prod(batch),
            dict(constants),
            registers=ptxas_figure(binary, r"Used (\d+) registers"),
            shared_bytes=geometry.shared_bytes + ptxas_figure(binary, r"(\d+) bytes smem"),
            spill_bytes=ptxas_figure(binary, r"(\d+) bytes spill stores"),
            ptx=binary.ptx,
            tangent_source=derived.source_of(instances[0], "jvp"),
            gradient_source=derived.source_of(instances[0], "vjp"),
        )
