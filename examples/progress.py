"""A progress bar for long loops. It shows only on a terminal, and goes when the loop ends."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(steps: Iterable[T]) -> Iterable[T]:
    is_muted = sys.stdout is None  # As train_lm.py leaves all processes but the first.
    return tqdm(steps, unit="step", leave=False, disable=is_muted or None)


def report(line: str) -> None:
    """Prints above the bar."""
    with tqdm.external_write_mode(sys.stderr):
        print(line, flush=True)
