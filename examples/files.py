"""Reads the tables and pictures that users bring. Ambiguous input raises ValueError."""

import argparse
import contextlib
import dataclasses
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from training import text

_DELIMITERS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": " "}
_NO_DATA = re.compile(r"#( .*)?|[\s,;|]*")  # A comment, as `numpy.savetxt` writes it, or no cells.
_NAME = re.compile(r"\W*[^\W\d]|#\d")
_FLAGS = "If the table is misread, pass --delimiter, --decimal or --header"


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """How a text table was saved. What is None must be plain from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: str | None = None

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        option = parser.add_argument_group("tables in text files").add_argument
        option("--encoding", help="if the text is not UTF-8 and has no byte-order mark")
        option("--delimiter", choices=list(_DELIMITERS), help="default: detected")
        option("--decimal", choices=[".", ","], help="the decimal mark")
        option("--header", choices=["yes", "no"], help="whether the first row names the columns")

    @classmethod
    def of(cls, args: argparse.Namespace) -> "TableFormat":
        return cls(args.encoding, args.delimiter, args.decimal, args.header)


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


def read_table(path: Path, saved_as: TableFormat | None = None) -> np.ndarray:
    """Finite numbers `[rows, columns]`, from a `.npy` file or from text. Prints what it read."""
    remarks: list[str] = []
    if path.suffix.lower() == ".npy":
        table = _read_array(path)
    else:
        table, remarks = _read_text(path, saved_as or TableFormat())
    print(f"{path}: {len(table)} rows, {table.shape[1]} columns", *remarks, sep="; ")
    return table


def _read_array(path: Path) -> np.ndarray:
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


def _read_text(path: Path, saved_as: TableFormat) -> tuple[np.ndarray, list[str]]:
    content = text.decode(path, saved_as.encoding).replace("\u2212", "-")
    lines = {n: x for n, x in enumerate(content.split("\n"), 1) if not _NO_DATA.fullmatch(x)}
    if not lines:
        raise ValueError(f"{path} is empty")
    columns = _parse(path, list(lines.values()), saved_as)
    names = [name for name in columns if not re.fullmatch(r"column\d+", name)]
    rows = len(next(iter(columns.values())))
    first, numbers = next(iter(lines)), list(lines)[len(lines) - rows :]
    if not names and rows < len(lines) - (saved_as.header == "yes"):
        raise ValueError(f"{path}, line {first}: it has fewer cells than the rows below. {_FLAGS}")

    # Columns of names, and a first column that alone has no heading, are not data.
    kept = {}
    for i, (name, cells) in enumerate(columns.items()):
        is_index = i == 0 and names and name not in names
        is_text = all(x is None or (isinstance(x, str) and _NAME.match(x)) for x in cells)
        if is_text and rows and re.fullmatch("(?i)(grand )?total|sum|mean|average", str(cells[-1])):
            raise ValueError(f"{path}, line {numbers[-1]}: this sums up the others; remove it")
        if not (is_index or is_text):
            place = (f"{path}, line {number}, column {i + 1}" for number in numbers)
            kept[i] = list(map(_number, cells, place))
    if not kept:
        raise ValueError(f"{path} has no numbers. {_FLAGS}")
    table = np.array(list(kept.values())).T

    # Years, column numbers and a row with a bad cell may all be names or data.
    counts_up = table.shape[1] > 1 + (table[0, 0] < 1000) and (np.diff(table[0]) == 1).all()
    has_number_as_name = any(re.fullmatch(r"(?i)\W*\d[\W\de]*|-?(nan|inf)", name) for name in names)
    if not saved_as.header and (
        has_number_as_name or (counts_up and not names and not table[0, 0] % 1)
    ):
        raise ValueError(f"{path}, line {first}: it may be names or data; pass --header yes or no")
    is_settled = saved_as.delimiter or saved_as.decimal
    if not is_settled and all(re.fullmatch(r"[-+]?\d+,\d+", line) for line in lines.values()):
        raise ValueError(
            f"{path} may be two columns, or one with decimal commas; pass --delimiter , or "
            "--decimal ,"
        )
    remarks = [f"header {', '.join(names[:8])}" if names else "no header"]
    if left_out := [str(i + 1) for i in range(len(columns)) if i not in kept]:
        remarks.append(f"left out column {', '.join(left_out)}")
    return table, remarks


def _parse(path: Path, lines: list[str], saved_as: TableFormat) -> dict[str, list[Any]]:
    """The columns by name, as floats or strings. DuckDB finds the dialect and the header."""
    import duckdb  # The scripts that read only pictures run without it.

    delimiter = _DELIMITERS.get(saved_as.delimiter or "")
    others = r"[;|\t]" if saved_as.decimal == "," else r"[,;|\t]"
    if not delimiter and not any(re.search(others, line) for line in lines):
        delimiter = " "
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "table.csv")).write_text("\n".join(lines) + "\n", "utf-8")
        try:
            found = duckdb.read_csv(
                str(copy),
                delimiter=delimiter,
                decimal=saved_as.decimal,
                header=saved_as.header and saved_as.header == "yes",
                comment="",
                auto_type_candidates=["DOUBLE"],
                sample_size=-1,
            )
            return {name: cells.tolist() for name, cells in found.fetchnumpy().items()}
        except duckdb.Error:
            raise ValueError(
                f"{path}: its rows differ in their cells or quotes. {_FLAGS}"
            ) from None


def _number(cell: float | str | None, place: str) -> float:
    if cell is None:
        raise ValueError(f"{place}: it is empty")
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(cell)):
            return number
    raise ValueError(f"{place}: {str(cell)!r} is not a finite number. {_FLAGS}")
