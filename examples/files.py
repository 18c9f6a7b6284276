"""Reads the tables and pictures that users bring. Ambiguous input raises ValueError."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from lm import text
from PIL import Image, ImageOps

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# What a spreadsheet or NumPy writes for a missing number. It is neither a comment nor a heading.
_MISSING_VALUE = re.compile(r"#(N/[AD]|NV|[^\s#]+[!?])|nan|NaN|-?inf")
_TO_ASCII = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u200b": ""})


def check_new_picture(path: Path) -> None:
    if path.exists():
        raise ValueError(f"{path} exists; remove it, or choose another --output")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or not path.parent.is_dir():
        raise ValueError(f"--output must be a .png or .jpg in a folder that exists, got {path}")


def read_image(path: Path) -> np.ndarray:
    """`[height, width, 3]`, from 0 to 1."""
    with Image.open(path) as opened:
        upright = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I"):  # 16 bits of grey, which convert() would clip.
            return np.asarray(upright)[..., None].repeat(3, -1) / 65535
        return np.asarray(upright.convert("RGB")) / 255


def save_image(image: Any, path: Path) -> None:
    Image.fromarray(np.rint(255 * np.clip(image, 0, 1)).astype(np.uint8)).save(path)


def read_table(path: Path, encoding: str | None = None) -> np.ndarray:
    """Finite numbers `[rows, columns]`, from a `.npy` file or from text in columns."""
    if path.suffix.lower() != ".npy":
        return _parsed(path, text.decode(path, encoding).translate(_TO_ASCII))
    try:
        table = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if table.ndim not in (1, 2) or table.dtype.kind not in "biuf" or table.size == 0:
        raise ValueError(f"{path} must hold rows of real numbers, got {table.dtype}{table.shape}")
    table = table.reshape(len(table), -1).astype(float)
    if not (is_finite := np.isfinite(table).all(1)).all():
        raise ValueError(f"{path}, row {is_finite.argmin()}: a value is not finite")
    return table


def _cells(content: str) -> list[tuple[int, list[str]]]:
    """Each line's number and cells, split at the delimiter that most lines have."""
    lines = [line for line in content.split("\n") if any(map(str.isdigit, line))][:100]
    unquoted = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines]
    common = (mark for mark in "\t;|," if 2 * sum(mark in line for line in unquoted) > len(lines))
    reader = csv.reader(io.StringIO(content), delimiter=next(common, " "), skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and not _is_comment(row[0])]


def _is_comment(cell: str) -> bool:
    return cell.startswith("#") and not _MISSING_VALUE.fullmatch(cell)


def _is_data(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _MISSING_VALUE.fullmatch(cell))


def _parsed(path: Path, content: str) -> np.ndarray:
    try:
        rows = _cells(content)
    except csv.Error as error:
        raise ValueError(f"{path}: {error}") from None
    start = next((i for i, (_, row) in enumerate(rows) if any(map(_is_data, row))), None)
    if start is None:
        raise ValueError(f"{path} has no numbers; write them plainly, as in -1234.5")
    counted = [str(i) for i in range(len(rows[start][1]))]
    if start == 0 and len(counted) > 2 and rows[0][1] in (counted, ["", *counted[:-1]]):
        print(f"{path}: line {rows[0][0]} only counts the columns, and is left out")
        start = 1
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    if not rows:
        raise ValueError(f"{path} has only a header")
    width = max(len(row) for _, row in rows)
    cells = np.array([row + [""] * (width - len(row)) for _, row in rows])

    # Columns of names, and an index that has no heading, are not data.
    kept = [i for i in range(width) if any(map(_is_like_a_number, cells[:, i]))]
    if header[:1] == [""] and len(header) == width and kept[1:] and kept[0] == 0:
        kept = kept[1:]
    if left_out := [i + 1 for i in range(width) if i not in kept and any(cells[:, i])]:
        print(f"{path}: left out column {', '.join(map(str, left_out))}")
    if re.match(r"(?i)(grand )?(total|sum|mean|average)\b", next(filter(None, cells[-1]))):
        raise ValueError(f"{path}, line {rows[-1][0]}: this sums up the others; remove it")

    numbers = cells[:, kept]
    with_commas = [cell for cell in numbers.flat if "," in cell]
    has_points = any("." in cell for cell in numbers.flat)
    is_unclear = has_points or all(map(_MAY_BE_THOUSANDS.fullmatch, with_commas))
    for (line, _), row in zip(rows, numbers, strict=True):
        for column, cell in zip(kept, row.tolist(), strict=True):
            if not _NUMBER.fullmatch(cell) or ("," in cell and is_unclear):
                problem = (
                    f"{cell!r} is not plainly a number, such as -1234.5" if cell else "it is empty"
                )
                raise ValueError(f"{path}, line {line}, column {column + 1}: {problem}")
    table = np.char.replace(numbers, ",", ".").astype(float)
    if not (is_finite := np.isfinite(table).all(1)).all():
        raise ValueError(f"{path}, line {rows[is_finite.argmin()][0]}: a value is too large")
    return table


def _is_like_a_number(cell: str) -> bool:
    """A column of such cells must not be mistaken for names and dropped."""
    return bool(re.fullmatch(r"[^A-Za-z]*\d[^A-Za-z]*([eE][+-]?\d+| ?[A-Za-z]{1,3})?", cell))
