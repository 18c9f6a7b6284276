"""Compiles instances of the kernel templates in ffi/ops, side by side, and caches them.

ffi/cuda/template.cuh shows how a template is declared.
"""

import dataclasses
import functools
import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Self

import numpy as np

from jaxkern import _native
from jaxkern._jit import cache, nvrtc, wgmma
from jaxkern._jit.cards import Card
from jaxkern._jit.compiler import CompileError, headers_digest


@dataclasses.dataclass(frozen=True)
class Code:
    """C++ from _fuse/scalar.py, which defines a struct that is named as its setting is."""

    text: str

    def __str__(self) -> str:
        return "compiled"


# A dtype or `Code` becomes a type. Text is a constant of the enum that has the setting's name.
Setting = bool | int | str | np.dtype | Code

_ELEMENT_TYPES = {
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float32": "float",
    "uint8": "uint8_t",
}
_BLOCK = re.compile(r"// jaxkern block: (\d+) (\d+)")
_QUIET_SECONDS = 3.0  # A longer wait says what it is for.


@dataclasses.dataclass(frozen=True)
class Instance:
    """A kernel template with its configuration.

    Attributes:
      header: where the template is, under ffi/ops. Its first folder is also its namespace.
    """

    header: str
    name: str
    card: Card
    settings: tuple[tuple[str, Setting], ...]

    @classmethod
    def of(cls, header: str, name: str, card: Card, **settings: Setting) -> Self:
        """The setting `key_tiles` becomes `Config::kKeyTiles`, and a dtype `t` `Config::T`."""
        named = ((key.rstrip("_"), value) for key, value in settings.items())
        return cls(header, name, card, tuple(named))

    @property
    def symbol(self) -> str:
        return f"jaxkern_{self.name}"

    def __str__(self) -> str:
        element = dict(self.settings).get("t", np.dtype(bool))
        shown = [
            key if value is True else f"{key}={value}"
            for key, value in self.settings
            if value is not False and not (isinstance(value, np.dtype) and value == element)
        ]
        heading = f"{self.name} for {self.card.architecture}"
        return f"{heading}: {', '.join(shown)}" if shown else heading

    @property
    def generated(self) -> str:
        return "\n".join(value.text for _, value in self.settings if isinstance(value, Code))

    def declarations(self) -> str:
        """C++ that defines `jaxkern::instance::{kBlock, Parameters, run}`."""
        settings = [*self.settings, ("shared_bytes", self.card.shared_bytes)]
        members = "\n".join(_member(key, value) for key, value in settings)
        return f"""
#include "ops/{self.header}"
{self.generated and _GENERATED.format(code=self.generated)}
namespace jaxkern::{self.header.partition("/")[0]} {{
struct Config {{
{members}
}};
namespace instance {{
constexpr Block kBlock = k{_camel_case(self.name)}Block<Config>;
static_assert(kBlock.shared_bytes <= Config::kSharedBytes, "the card has too little shared memory");
using Parameters = decltype(parameters_of({self.name}<Config>));
JAXKERN_KERNEL run(const Parameters& p) {{ {self.name}<Config>(p); }}
}}
}}
namespace instance = jaxkern::{self.header.partition("/")[0]}::instance;
"""


@dataclasses.dataclass(frozen=True)
class Compiled:
    digest: str
    image: bytes
    threads: int
    shared_bytes: int
    ptx: str = ""  # Only for a portable card.
    log: str = ""


def _camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _member(key: str, value: Setting) -> str:
    name = _camel_case(key)
    if isinstance(value, np.dtype):
        return f"  using {name} = {_ELEMENT_TYPES[value.name]};"
    if isinstance(value, Code):
        return f"  using {name} = ::generated::{name};"
    text = f"{name}::k{_camel_case(value)}" if isinstance(value, str) else str(value).lower()
    return f"  static constexpr auto k{name} = {text};"


_GENERATED = """
#include <jaxkern/guards.h>
#include <jaxkern/fuse/lax.h>
#include <jaxkern/fuse/special.h>
namespace generated {{
{code}
}}
"""
# A precise division calls a subroutine, so ptxas would wait for each GEMM. XLA has none either.
_OPTIONS_FOR_GENERATED = "--prec-div=false", "--prec-sqrt=false"

_ENTRY = """
extern "C" __global__ void
    __launch_bounds__(instance::kBlock.threads, instance::kBlock.min_resident)
    {symbol}(const __grid_constant__ instance::Parameters p) {{
  asm volatile("// jaxkern block: %0 %1" ::"n"(instance::kBlock.threads),
               "n"(int(instance::kBlock.shared_bytes)));
  instance::run(p);
}}
"""


def _files(instance: Instance) -> Mapping[str, str]:
    files = {"main.cu": instance.declarations() + _ENTRY.format(symbol=instance.symbol)}
    if instance.card.has_wgmma:
        element = dict(instance.settings).get("t")
        files["wgmma.inc"] = wgmma.wrappers(_ELEMENT_TYPES.get(str(element), ""))
    return files


def _options(instance: Instance) -> tuple[str, ...]:
    return _OPTIONS_FOR_GENERATED if instance.generated else ()


def _compiler(card: Card) -> nvrtc.Nvrtc:
    return nvrtc.Nvrtc(card.architecture, card.shared_bytes, card.capability)


def digest_of(instance: Instance) -> str:
    compiler = _compiler(instance.card).version()
    headers = _native.HEADERS_DIGEST, instance.generated and headers_digest()
    return cache.digest(compiler, headers, instance.card, _files(instance), _options(instance))


def build(instance: Instance, digest: str) -> Compiled:
    card = instance.card
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _files(instance).items():
            Path(folder, name).write_text(text, "utf-8")
        options = f"-arch={card.architecture}", f"-I{_native.HEADERS}", *_options(instance)
        image, log, ptx = _compiler(card).run_with(Path(folder), options)
    if not (block := _BLOCK.search(ptx)):
        raise CompileError(f"jaxkern's kernel {instance} does not compile:\n{log}")
    return Compiled(digest, image, int(block[1]), int(block[2]), ptx * card.is_portable, log)


def _build_and_store(instance: Instance, digest: str) -> Compiled:
    compiled = build(instance, digest)
    metadata = dataclasses.asdict(compiled)
    cache.write(digest, metadata, metadata.pop("image"))
    return compiled


_jobs: dict[Instance, futures.Future[Compiled]] = {}
_lock = threading.Lock()


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(os.cpu_count(), "jaxkern compiler")


def start(instances: Iterable[Instance]) -> bool:
    """Reads these from the cache, or starts to compile them. Returns whether all are ready."""
    are_ready = True
    with _lock:
        for instance in instances:
            job = _jobs.get(instance)
            # A failure may have been the machine's, such as a full disk.
            if job is None or (job.done() and job.exception()):
                job = _jobs[instance] = _job_for(instance)
            are_ready &= job.done()
    return are_ready


def _job_for(instance: Instance) -> futures.Future[Compiled]:
    digest = digest_of(instance)
    if not (entry := cache.read(digest)):
        return _pool().submit(_build_and_store, instance, digest)
    job = futures.Future[Compiled]()
    job.set_result(Compiled(image=entry[1], **entry[0]))
    return job


class _Wait:
    """Adds up the waits of this process, and explains them once when they become long."""

    seconds = 0.0

    @classmethod
    def until_done(cls, jobs: Sequence[futures.Future[Compiled]]) -> None:
        if cls.seconds >= _QUIET_SECONDS:
            return
        started = time.monotonic()
        if not futures.wait(jobs, _QUIET_SECONDS - cls.seconds).not_done:
            cls.seconds += time.monotonic() - started
            return
        cls.seconds = _QUIET_SECONDS
        with _lock:
            names = dict.fromkeys(x.name for x, job in _jobs.items() if not job.done())
        logging.getLogger("jaxkern").warning(
            "jaxkern is compiling kernels for this card (%s). Later runs read them from its cache.",
            ", ".join(names),
        )


def finish(instances: Sequence[Instance]) -> list[Compiled]:
    """Waits for instances that were started."""
    jobs = [_jobs[instance] for instance in instances]
    _Wait.until_done(jobs)
    return [job.result() for job in jobs]
