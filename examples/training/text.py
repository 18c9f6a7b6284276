"""Reads text and turns it into tokens."""

import codecs
import collections
import pydoc_data.topics
import re
import sysconfig
import tokenize
import unicodedata
from pathlib import Path

import numpy as np

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
DOCUMENT_START = 0  # The token of the NUL byte, which no text has.
_BLANK_LINES = r"\n(?:[^\S\n]*\n){2,}"
_PIECE = re.compile(r" ?[^\W\d_]+| ?\d{1,3}|\n *| ?(?:[^\w\s]|_){1,3}| +|\s")


def read(path: Path, encoding: str | None = None) -> str:
    return decode(path, encoding).strip("\n") + "\n"


def decode(path: Path, encoding: str | None = None) -> str:
    """The same lines however the file was saved. Raises ValueError if that cannot be told."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding that Python knows") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not valid {encoding}; name the file's encoding, "
            "as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes: it is not text, or needs --encoding utf-16-le")
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    return unicodedata.normalize("NFC", text).rstrip("\n\x1a")


def bundled(with_library: bool) -> str:
    """Python's language reference and, for a larger model, its standard library's source."""
    documents = list(pydoc_data.topics.topics.values())
    if with_library:
        root = Path(sysconfig.get_path("stdlib"))
        skipped = {"site-packages", "dist-packages", "test", "tests", "encodings", "pydoc_data"}
        for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
            if path.parent.name not in skipped:
                with tokenize.open(path) as file:
                    documents.append(file.read())
    return "\n".join(dict.fromkeys(documents))


class Tokenizer:
    """The most common words and punctuation of a text. The rest is encoded as bytes."""

    def __init__(self, text: str, size: int) -> None:
        counts = collections.Counter(piece.encode() for piece in _PIECE.findall(text))
        common = [piece for piece, _ in counts.most_common() if len(piece) > 1]
        self.pieces = [bytes([byte]) for byte in range(256)] + common[: size - 256]
        self._ids = {piece: [index] for index, piece in enumerate(self.pieces)}

    def encode(self, text: str) -> np.ndarray:
        pieces = (piece.encode() for piece in _PIECE.findall(text))
        return np.fromiter((i for piece in pieces for i in self._ids.get(piece, piece)), np.int32)

    def encode_documents(self, text: str, separator: str = _BLANK_LINES) -> np.ndarray:
        """Two blank lines end a document. Each starts with DOCUMENT_START."""
        documents = filter(None, re.split(separator, text.strip("\n")))
        return np.concatenate([np.insert(self.encode(d), 0, DOCUMENT_START) for d in documents])

    def decode(self, tokens: list[int]) -> str:
        joined = b"".join(self.pieces[token] for token in tokens)
        return joined.replace(self.pieces[DOCUMENT_START], b"\n\n\n").decode(errors="replace")
