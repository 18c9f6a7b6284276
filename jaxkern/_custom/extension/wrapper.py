"""Runs an extension's host code for one call. include/jaxkern/extension/channel.h is the other end.

Each request names the method of `Trace` that answers it.
"""

import builtins
import contextlib
import json
import subprocess
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._custom.extension import operations
from jaxkern._custom.extension.host_build import HostProgram
from jaxkern._custom.extension.launches import Launch
from jaxkern._custom.extension.operations import NeedsValues, Options
from jaxkern._custom.extension.tensors import DTYPES, Storage, Tensor
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import CompileError

# A made-up address is this, a storage's number times the spacing, and an offset. No process has it.
_FIRST_ADDRESS, _SPACING = 0x7A00_0080_0000_0000, 2**40
_EMULATED_CARD = 4, 80, 163 << 10


class Request(NamedTuple):
    """`last_typed` is the tensor whose dtype the host code last asked for."""

    name: str
    place: str | None
    last_typed: int
    arguments: list[Any]


@contextlib.contextmanager
def started(program: HostProgram) -> Iterator["Connection"]:
    with subprocess.Popen([program.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Connection(program, process)
        finally:
            process.kill()


class Connection:
    def __init__(self, program: HostProgram, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._program, self._process = program, process
        self._input, self._output = process.stdin, process.stdout

    def receive(self) -> Request:
        if not (line := self._output.readline()):
            status = self._process.wait()
            how = f"by signal {-status}" if status < 0 else f"with the status {status}"
            return Request("error", None, -1, ["RuntimeError", f"its host code ended {how}"])
        name, site, last_typed, arguments = json.loads(line.decode(errors="replace"))
        return Request(name, self._program.place(*site), last_typed, arguments or [])

    def bindings(self) -> Iterator[Request]:
        while (request := self.receive()).name != "ready":
            if request.name in ("error", "fault", "uncompiled", "undefined"):
                raise RuntimeError(f"the extension failed as it started: {request.arguments}")
            yield request

    def send(self, words: Sequence[object]) -> None:
        self._input.write(" ".join(map(str, words)).encode() + b"\n")
        self._input.flush()


class NeedsInt64(Exception):
    """The call might succeed if the array at this position were int64."""

    def __init__(self, position: int, error: Exception | None) -> None:
        self.position, self.error = position, error


class Trace:
    """One call of the function `name`. The arrays at the positions in `widened` are int64."""

    def __init__(
        self,
        program: HostProgram,
        name: str,
        arrays: Sequence[jax.Array],
        widened: Collection[int],
        stack_bytes: int,
    ) -> None:
        self._program, self._name, self._stack_bytes = program, name, stack_bytes
        self._tensors = [
            Tensor.of(x, np.dtype(np.int64) if i in widened else x.dtype, origin=i)
            for i, x in enumerate(arrays)
        ]
        self._count, self._storages = len(arrays), list[Storage]()

    def run(self, index: int, words: Sequence[object]) -> list[Any]:
        """The function's results, and then each argument that it wrote.

        In `words`, None stands for the next array.
        """
        tensors = iter(range(self._count))
        given = [self._described(next(tensors)) if word is None else [word] for word in words]
        with started(self._program) as connection:
            list(connection.bindings())
            connection.send([index, *(word for own in given for word in own)])
            while (request := connection.receive()).name != "return":
                if (answer := self._answer(request)) is not None:
                    connection.send(answer)
        own = [self._decoded(x) for x in request.arguments]
        own = own[0] if own and isinstance(own[0], list) else own
        written = [x for x in self._tensors[: self._count] if x.storage.is_written]
        return jax.tree.map(lambda x: x.read() if isinstance(x, Tensor) else x, own + written)

    def _answer(self, request: Request) -> Sequence[object] | None:
        where = f"{self._name}: at {request.place}, " if request.place else f"{self._name}: "
        try:
            return getattr(self, f"_{request.name}")(*request.arguments)
        except NeedsValues as reason:
            raise TypeError(
                f"{where}{reason} needs the values in a tensor, which are not known while JAX "
                "traces. Pass what the host needs as an argument"
            ) from None
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            is_plain = type(error).__module__ == "builtins"
            placed = (type(error) if is_plain else TypeError)(f"{where}{error}")
            if request.name == "error" and request.last_typed >= 0:
                self._ask_for_int64(self._tensors[request.last_typed].storage, placed)
            raise placed from None

    def _ask_for_int64(self, storage: Storage, error: Exception | None = None) -> None:
        if storage.origin is not None and storage.dtype.kind in "iu" and storage.dtype.itemsize < 8:
            raise NeedsInt64(storage.origin, error)

    # Values

    def _decoded(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self._decoded, x))
        if not isinstance(x, dict):
            return ... if x == "..." else x
        ((tag, value),) = x.items()
        match tag:
            case "tensor":
                return self._tensors[value]
            case "float":
                return float.fromhex(value)
            case "slice":
                return slice(*value)
            case "dtype" if value < len(DTYPES):
                return Options(DTYPES[value])
            case "on_gpu" | "format":
                return Options(**x)
            case "options":
                return _merged(self._decoded(value))
        raise TypeError(f"{self._name} uses a type that jaxkern has no stand-in for")

    def _described(self, number: int) -> list[int]:
        x = self._tensors[number]
        if x.dtype not in DTYPES:
            raise TypeError(f"{self._name}: an extension cannot take {x.dtype}")
        if x.storage not in self._storages:
            self._storages.append(x.storage)
        start = _FIRST_ADDRESS + self._storages.index(x.storage) * _SPACING
        address = start + x.offset * x.dtype.itemsize if x.size else 0
        rank = len(x.shape)
        return [number, DTYPES.index(x.dtype), address, rank, *x.shape, rank, *x.strides]

    def _added(self, x: Tensor) -> list[int]:
        self._tensors.append(x)
        return self._described(len(self._tensors) - 1)

    def _locate(self, address: int) -> tuple[Storage, int] | None:
        number, offset = divmod(address - _FIRST_ADDRESS + _SPACING // 2, _SPACING)
        is_known = 0 <= number < len(self._storages)
        return (self._storages[number], offset - _SPACING // 2) if is_known else None

    # Requests

    def _operate(self, name: str, *given: Any) -> list[int]:
        arguments = self._decoded(list(given))
        options = _merged(arguments)
        arguments = [x for x in arguments if not isinstance(x, Options)]
        while arguments and arguments[-1] is None:
            arguments.pop()
        result = operations.run(name, arguments, options)
        if isinstance(result, list):
            return [len(result), *(word for x in result for word in self._added(x))]
        if not name.endswith("_"):
            return self._added(result)
        self._tensors[given[0]["tensor"]] = result
        return self._described(given[0]["tensor"])

    def _is_contiguous(self, given: Any, format: int) -> list[int]:
        x = self._decoded(given)
        return [int(x is None or x.is_dense(operations.order_of(format, len(x.shape))))]

    def _is_dense(self, given: Any) -> list[int]:
        x = self._decoded(given)
        return [int(x.is_dense(x.order))]

    def _card(self) -> Sequence[int]:
        if jax.default_backend() != "gpu":
            return _EMULATED_CARD
        compiler = nvrtc.local_compiler()
        return jax.local_devices()[0].core_count, compiler.capability, compiler.max_shared_bytes

    def _launch(
        self, unit: str, local_type: str, grid: Any, block: Any, shared_bytes: int, given: Any
    ) -> None:
        arguments = [bytes.fromhex(text) for text, _ in given]
        for data, (_, points_to_int64) in zip(arguments, given, strict=True):
            if points_to_int64 and (found := self._locate(int.from_bytes(data, "little"))):
                self._ask_for_int64(found[0])
        source = self._program.sources[unit]
        launch = Launch(source, local_type, tuple(grid), tuple(block), shared_bytes, arguments)
        launch.run(self._locate, self._stack_bytes)

    def _allocate(self, size: int, holds_floats: bool) -> list[int]:
        dtype = np.dtype(np.float32 if holds_floats else np.uint8)
        return self._added(Tensor.of(jnp.zeros(-(-size // dtype.itemsize), dtype), dtype))

    def _span(self, address: int, size: int) -> tuple[Storage, int, int]:
        """The storage, and the first word and the end of these bytes in its data."""
        if not (found := self._locate(address)):
            raise NeedsValues("a copy to the host")
        (storage, offset), width = found, found[0].data.dtype.itemsize
        if offset % width or size % width or not 0 <= offset <= storage.data.nbytes - size:
            raise ValueError(f"{size} bytes at {offset} are not whole elements inside a tensor")
        return storage, offset // width, (offset + size) // width

    def _set_bytes(self, address: int, value: int, size: int) -> None:
        if size:
            storage, start, end = self._span(address, size)
            element = np.full(storage.data.dtype.itemsize, value, np.uint8).view(storage.data.dtype)
            storage.replace(storage.data.at[start:end].set(element[0]))

    def _copy_bytes(self, address: int, source: int | str, size: int) -> None:
        if not size:
            return
        storage, start, _ = self._span(address, size)
        if isinstance(source, str):
            values = jnp.asarray(np.frombuffer(bytes.fromhex(source), storage.data.dtype))
        else:
            other, first, end = self._span(source, size)
            values = other.data[first:end].view(storage.data.dtype)
        storage.replace(lax.dynamic_update_slice(storage.data, values, [start]))

    def _read(self, what: str) -> None:
        raise NeedsValues(what)

    def _error(self, kind: str, message: str) -> None:
        raise getattr(builtins, kind)(message)

    def _fault(self) -> None:
        raise RuntimeError(
            "the host code took a tensor's pointer, and later read or wrote an invalid address. "
            "Only a kernel may follow such a pointer"
        )

    def _uncompiled(self, message: str) -> None:
        raise CompileError(f"{self._name} calls host code that does not compile:\n{message}")

    def _undefined(self, symbol: str) -> None:
        raise CompileError(
            f"{self._name} calls {symbol}, which none of the extension's files defines"
        )


def _merged(values: Sequence[Any]) -> Options:
    options = Options()
    for x in values:
        options = options.merged(x) if isinstance(x, Options) else options
    return options
