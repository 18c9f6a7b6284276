"""Compiled kernels and tuning results, on disk. Without a usable cache, everything still works."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

# An entry is the SHA-256 of its key and payload, then the payload: a line of JSON, and bytes.
_VERSION = "v1"
_CHECKSUM_BYTES = 32
_MAX_ENTRIES = 20_000  # Some hundreds of megabytes.


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(key: str) -> tuple[Any, bytes] | None:
    """What was written under `key`, unless it is missing or damaged."""
    if not (folder := _folder()):
        return None
    try:
        entry = (folder / key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, payload):
        return None
    metadata, _, data = payload.partition(b"\n")
    return json.loads(metadata), data


def write(key: str, metadata: Any, data: bytes = b"") -> None:
    if not (folder := _folder()):
        return
    payload = json.dumps(metadata).encode() + b"\n" + data
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as scratch:
        # The rename is atomic, so another process sees all of the entry or none of it.
        staged = Path(scratch, key)
        staged.touch(0o600)
        staged.write_bytes(_checksum(key, payload) + payload)
        staged.replace(folder / key)
        _prune(folder)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _folder() -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("JAXKERN_CACHE_DIR") or Path(home, "jaxkern"), _VERSION)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _warn(f"{folder} cannot be made: {error.strerror}")
        return None
    # Whoever can write here can run code as this user.
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        _warn(f"other users can write to {folder}")
        return None
    return folder


@functools.cache
def _warn(reason: str) -> None:
    message = f"jaxkern compiles without a cache, because {reason}. Set JAXKERN_CACHE_DIR."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.cache  # Once in a process.
def _prune(folder: Path) -> None:
    entries = [entry for entry in os.scandir(folder) if entry.is_file()]
    if len(entries) > _MAX_ENTRIES:
        entries.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in entries[: len(entries) - _MAX_ENTRIES // 2]:
            os.unlink(entry.path)
