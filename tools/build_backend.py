"""scikit-build-core, plus the CUDA compiler's wheels where needed, and progress on the terminal."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from cuda_toolchain import compiler_requirements
from scikit_build_core import build as _base
from scikit_build_core.build import *  # noqa: F403

_PROGRESS = re.compile(
    rb"-- jaxkern: (.*)|(\[\d+/\d+\]) Building \w+ object .*?(ffi/(?!.*ffi/).*)\.o\b"
)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _base.get_requires_for_build_wheel(config_settings) + compiler_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _base.get_requires_for_build_editable(config_settings) + compiler_requirements()


def build_wheel(*args: Any, **kwargs: Any) -> str:  # type: ignore[no-redef]
    with _showing_progress():
        return _base.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:  # type: ignore[no-redef]
    with _showing_progress():
        return _base.build_editable(*args, **kwargs)


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    """pip hides a build's output, so the lines that show progress are copied to the terminal."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # There is no terminal.
            if not os.isatty(1):
                terminal = stack.enter_context(open("/dev/tty", "wb", buffering=0))
                stack.enter_context(_copying_progress(terminal))
        yield


@contextlib.contextmanager
def _copying_progress(terminal: BinaryIO) -> Iterator[None]:
    read_end, write_end = os.pipe()
    stdout = os.dup(1)

    def copy() -> None:
        with open(read_end, "rb") as lines, open(stdout, "wb", buffering=0) as log:
            for line in lines:
                log.write(line)
                if match := _PROGRESS.match(line):
                    terminal.write(
                        b"\r  jaxkern: " + b" ".join(filter(None, match.groups())) + b"\n"
                    )

    thread = threading.Thread(target=copy)
    thread.start()
    os.dup2(write_end, 1)
    os.close(write_end)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)  # This closes the pipe, which ends the thread.
        thread.join()
