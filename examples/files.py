"""Reads the tables and pictures that users bring. Ambiguous input raises ValueError."""

import argparse
import dataclasses
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lm import text
from PIL import Image, ImageOps

_DELIMITERS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": r"\s+"}
_TO_ASCII = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u200b": ""})
# What NumPy or a spreadsheet writes for a missing number. A row of these is not a header.
_MISSING_VALUE = r"nan|NaN|NA|[nN]/[aA]|#N/A|#[A-Z/0]+[!?]"
_SUMMARY_WORDS = ("total", "grand total", "sum", "mean", "average")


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
        option("--delimiter", choices=list(_DELIMITERS), help="default: the one in most rows")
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
        try:
            table, remarks = _read_text(path, saved_as or TableFormat())
        except pd.errors.EmptyDataError:
            raise ValueError(f"{path} is empty") from None
        except pd.errors.ParserError as error:
            raise ValueError(f"{path}: {str(error).strip()}") from None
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
    content = text.decode(path, saved_as.encoding).translate(_TO_ASCII)
    content, comments = re.subn(r"(?m)^#( .*)?$", "", content)  # As `numpy.savetxt` writes them.
    cells, delimiter = _cells(content, saved_as)
    decimal = saved_as.decimal or _decimal_mark(path, cells)
    numbers = _as_numbers(cells, decimal)
    is_missing = cells.apply(lambda column: column.str.fullmatch(_MISSING_VALUE))
    if not (has_numbers := (numbers.notna() | is_missing).any(axis=1)).any():
        raise ValueError(f"{path} has no numbers; write them plainly, as in -1234.5")
    # Rows of text alone come first: any titles, and then the header.
    start = 0 if saved_as.header == "no" else int(has_numbers.argmax())
    if start == 0 and saved_as.header != "no":
        start = int(saved_as.header == "yes" or _starts_with_header(path, cells, numbers))
    header = cells.iloc[start - 1] if start else None
    cells, numbers = cells.iloc[start:], numbers.iloc[start:]
    if not numbers.notna().any(axis=None):
        raise ValueError(f"{path} has only a header")
    is_plain = saved_as.delimiter or saved_as.decimal or (header is not None and header.all())
    if not is_plain and delimiter == "," and _may_be_one_column(cells):
        raise ValueError(
            f"{path} may be two columns, or one with decimal commas; pass --delimiter , or "
            "--decimal ,"
        )

    # Columns of names, and an index that has no heading, are not data.
    kept = [
        i for i in cells if numbers[i].notna().any() or cells[i].str.match(r"[-+$€£(]*\d").all()
    ]
    if header is not None and header[0] == "" and kept[0] == 0 and kept[1:]:
        kept = kept[1:]
    if cells.iloc[-1, 0].lower().startswith(_SUMMARY_WORDS):
        raise ValueError(f"{path}, line {cells.index[-1]}: this sums up the others; remove it")
    table = numbers[kept].to_numpy(float)
    for row, column in np.argwhere(~np.isfinite(table))[:1]:
        cell = cells[kept].iloc[row, column]
        problem = (
            f"{cell!r} is not a finite number, such as -1234{decimal}5" if cell else "it is empty"
        )
        raise ValueError(f"{path}, line {cells.index[row]}, column {kept[column] + 1}: {problem}")

    remarks = ["no header" if header is None else f"header {', '.join(header[kept][:8])}"]
    if skipped := comments + max(start - 1, 0):
        remarks.append(f"left out {skipped} lines of comments or titles")
    if left_out := [str(i + 1) for i in cells if i not in kept and cells[i].any()]:
        remarks.append(f"left out column {', '.join(left_out)}")
    return table, remarks


def _cells(content: str, saved_as: TableFormat) -> tuple[pd.DataFrame, str]:
    """The rows that are not blank, as strings, indexed by their line numbers. And the delimiter."""
    lines = content.split("\n")
    sample = [re.sub(r'"[^"]*"', "", line) for line in lines if re.search(r"\d", line)][:100]
    candidates = [mark for mark in "\t;|," if mark != saved_as.decimal]
    common = (mark for mark in candidates if 2 * sum(mark in x for x in sample) > len(sample))
    delimiter = next(common, r"\s+")
    if saved_as.delimiter:
        delimiter = _DELIMITERS[saved_as.delimiter]
    # Rows may differ in length, as a title does. The widest sets the number of columns.
    width = max(len(x.split(delimiter if len(delimiter) == 1 else None)) for x in lines) or 1
    cells = pd.read_csv(
        io.StringIO(content),
        sep=delimiter,
        header=None,
        names=range(width),
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += 1
    is_filled = cells != ""
    if not is_filled.any(axis=None):
        raise pd.errors.EmptyDataError
    last_column = is_filled.any().to_numpy().nonzero()[0][-1]
    return cells.loc[is_filled.any(axis=1), :last_column], delimiter


def _as_numbers(cells: pd.DataFrame, decimal: str) -> pd.DataFrame:
    """NaN for each cell that is not a number with this decimal mark."""
    swap = str.maketrans(",.", ".,") if decimal == "," else {}
    return cells.apply(lambda column: pd.to_numeric(column.str.translate(swap), errors="coerce"))


def _decimal_mark(path: Path, cells: pd.DataFrame) -> str:
    with_commas = cells.stack()[lambda x: x.str.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?")]
    if with_commas.empty:
        return "."
    if with_commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        raise ValueError(
            f"{path}: the comma in {with_commas.iloc[0]!r} may mark decimals or thousands; pass "
            "--decimal , or save the numbers without it"
        )
    return ","


def _starts_with_header(path: Path, cells: pd.DataFrame, numbers: pd.DataFrame) -> bool:
    is_number = numbers.notna()
    first = is_number.iloc[0]
    if not first.any():
        return False
    if cells.iloc[0, 0] == "" and len(cells) > 1 and cells.iloc[1:, 0].all():  # Above an index.
        return True
    # Years or column numbers, or any numbers beside text, may be names.
    values = numbers.iloc[0][first]
    is_whole = cells.iloc[0][first].str.isdigit().all()
    counts_up = len(values) > 1 + (values.iloc[0] < 1000) and (np.diff(values) == 1).all()
    if is_whole and (counts_up or not first.all()):
        row = ", ".join(cells.iloc[0][:8])
        raise ValueError(
            f"{path}, line {cells.index[0]}: {row!r} may be names or data; pass --header yes or "
            "--header no"
        )
    return False


def _may_be_one_column(cells: pd.DataFrame) -> bool:
    if cells.shape[1] != 2:
        return False
    return bool(cells[0].str.fullmatch(r"[-+]?\d+").all() and cells[1].str.fullmatch(r"\d*").all())
