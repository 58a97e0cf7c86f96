"""A text file's bytes: decompressed, in UTF-8, with `\\n` between lines, and small enough."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import limits
from labelfleet.workers.errors import UserError

_CODECS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_BLOCK_BYTES = 2**22
_BYTES_A_LINE = 50  # of memory, for a row's offsets and codes


class Malformed(UserError):
    """A mistake in a text file, or a sign that the file has another format."""


def suffix_of(source: str) -> str:
    """In lower case, without that of the compression."""
    stem, suffix = os.path.splitext(source.lower())
    return os.path.splitext(stem)[1] if suffix in _CODECS else suffix


def read_utf8(source: str, growth: int = 5) -> bytes:
    """`growth` is the memory that the caller will take for each byte."""
    if not storage.is_file(source):
        raise UserError("no such file. Check the path.")
    blocks, size, lines = [], 0, 0
    try:
        with storage.open_input(source) as stored:
            stored_size = stored.size()
            limits.check_memory(growth * stored_size)
            codec = _CODECS.get(os.path.splitext(source)[1].lower())
            file = codec(stored) if codec else stored
            while block := file.read(_BLOCK_BYTES if codec else stored_size):
                size += len(block)
                lines += block.count(b"\n", 0, _BLOCK_BYTES) * max(1, len(block) // _BLOCK_BYTES)
                limits.check_expansion(stored_size, size)
                limits.check_memory(growth * size + _BYTES_A_LINE * lines)
                blocks.append(block)
        data = b"".join(blocks).removeprefix(codecs.BOM_UTF8)
        blocks.clear()
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Malformed(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot be read: {error}") from None
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def read_text(source: str, growth: int = 15) -> str:
    """The default `growth` is that of parsers written in Python."""
    return not_empty(read_utf8(source, growth)).decode()


def lines_of(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")


def not_empty(data: bytes) -> bytes:
    if not data or data.isspace():
        raise UserError("the file is empty.")
    return data
