"""One question about one context, and the two containers that keep many of them out of memory."""

import errno
import hashlib
import json
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import overload

from kvexp.errors import KvexpError


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Row:
    index: int  # place in the source, before sampling
    task: str
    context: str
    question: str
    answer_prefix: str
    answers: tuple[str, ...]  # () is unlabelled; ("",) is an empty reference, which scores 0
    max_new_tokens: int | None
    metric: str
    buckets: tuple[str, ...] = ()  # a benchmark's own breakdowns, such as "length/0-4k"
    classes: tuple[str, ...] = ()  # the labels or options that a metric chooses among

    @cached_property
    def context_key(self) -> str:
        return _digest(self.context)

    @cached_property
    def key(self) -> str:
        """A hash of everything but `index`, equal across processes and machines."""
        content = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "index"}
        return _digest(json.dumps(content | {"context": self.context_key}, sort_keys=True))


class LazyRows(Sequence[Row]):
    """Rows that are fetched, by address, each time they are asked for."""

    def __init__(self, addresses: Sequence[int], fetch: Callable[[int], Row]) -> None:
        self._addresses = addresses
        self._fetch = fetch

    def __len__(self) -> int:
        return len(self._addresses)

    @overload
    def __getitem__(self, position: int) -> Row: ...
    @overload
    def __getitem__(self, position: slice) -> "LazyRows": ...
    def __getitem__(self, position: int | slice) -> "Row | LazyRows":
        if isinstance(position, slice):
            return LazyRows(self._addresses[position], self._fetch)
        return self._fetch(self._addresses[position])


def spool(rows: Iterable[Row]) -> LazyRows:
    """Park rows in a nameless temporary file: memory stays flat, and later edits of the source cannot reach them."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the rows do)
    lock = threading.Lock()

    def fetch(offset: int) -> Row:
        with lock:
            file.seek(offset)
            return pickle.load(file)

    weakref.finalize(fetch, file.close)
    offsets = []
    try:
        for row in rows:
            offsets.append(file.tell())
            pickle.dump(row, file)
        file.flush()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise KvexpError(f"{tempfile.gettempdir()} has no room for the rows; set TMPDIR to a larger disk") from None
    return LazyRows(offsets, fetch)
