"""The one place where files are opened and unpacked, and where bytes become text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from kvexp.data.limits import MAX_GZIP_BYTES, MAX_ROW_CHARACTERS, TOO_LARGE
from kvexp.errors import KvexpError


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    try:
        with open(path, "rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise KvexpError(f"{path} is a damaged gzip file ({error})") from None
    except OSError as error:
        raise KvexpError(f"{path}: {error.strerror or error}") from None


def read_blocks(path: str) -> Iterator[bytes]:
    """Far quicker than parsing, so a file that unpacks past the limit is refused in seconds."""
    with open_bytes(path) as file:
        while block := file.read(2**18):
            if isinstance(file, gzip.GzipFile) and file.tell() > MAX_GZIP_BYTES:
                raise KvexpError(f"{path}: a gzip file may unpack to at most {MAX_GZIP_BYTES:,} bytes; unpack it first")
            yield block


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except UnicodeError:
        raise KvexpError(
            f"{path} is not {encoding} text. Save it as UTF-8, or set dataset.encoding (utf-16, cp1252, gbk, ...)"
        ) from None


def read_lines(path: str, encoding: str) -> Iterator[str]:
    """An overlong line is refused as soon as it passes the limit, without reading the rest of it."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise KvexpError(f"{path}, line {number}: {TOO_LARGE}")
            yield line.lstrip("\ufeff")  # joined files carry a byte-order mark each
