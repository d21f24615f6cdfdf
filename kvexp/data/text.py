"""The one place where bytes become text."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from kvexp.errors import KvexpError

MAX_ROW_CHARACTERS = 32_000_000  # about 8 million tokens
TOO_LARGE = f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters"


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as file:
            yield file
    except UnicodeError:
        raise KvexpError(
            f"{path} is not {encoding} text. Save it as UTF-8, or set dataset.encoding (utf-16, cp1252, gbk, ...)"
        ) from None
    except OSError as error:
        raise KvexpError(f"{path}: {error.strerror}") from None


def read_lines(path: str, encoding: str) -> Iterator[str]:
    """An overlong line is refused as soon as it passes the limit, without reading the rest of it."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise KvexpError(f"{path}, line {number}: {TOO_LARGE}")
            yield line.lstrip("\ufeff")  # joined files carry a byte-order mark each
