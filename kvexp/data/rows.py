"""One question about one context, and the two containers that keep many of them out of memory."""

import errno
import hashlib
import json
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import overload

from kvexp.errors import KvexpError


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class Row:
    index: int  # place in the source, before sampling; the turns of a conversation share it
    task: str
    context: str
    question: str
    answer_prefix: str
    answers: tuple[str, ...]  # () is unlabelled; ("",) is an empty reference, which scores 0
    max_new_tokens: int | None
    metric: str
    buckets: tuple[str, ...] = ()  # a benchmark's own breakdowns, such as "length/0-4k"
    classes: tuple[str, ...] = ()  # the labels or options that a metric chooses among
    system: str | None = None
    # Earlier questions with their reference answers. The turns of a conversation are rows that differ only in
    # `turn`, `history`, `question`, `answers`, and perhaps `task` and `metric`.
    history: tuple[tuple[str, str], ...] = ()
    turn: int = 0

    @property
    def is_fed(self) -> bool:
        """`answers[0]` is fed to the model, and nothing is generated."""
        return self.metric == "perplexity"

    @property
    def previous(self) -> "Row | None":
        """The turn before this one: it has that row's `prompt_key`."""
        if not self.history:
            return None
        question, answer = self.history[-1]
        return replace(self, question=question, answers=(answer,), history=self.history[:-1], turn=self.turn - 1)

    @cached_property
    def context_key(self) -> str:
        return _digest(self.context)

    @cached_property
    def cluster_key(self) -> str:
        """What intervals resample: the context, or where there is none the problem or conversation."""
        if self.context.strip():
            return self.context_key
        return _digest(json.dumps([self.system, self.history[0][0] if self.history else self.question]))

    @cached_property
    def prompt_key(self) -> str:
        """A hash of what decides the answer, and of nothing that only scores it."""
        ending = self.answers[:1] if self.is_fed else self.max_new_tokens
        prompt = [self.system, self.context_key, self.history, self.question, self.answer_prefix, ending]
        return _digest(json.dumps(prompt))

    @cached_property
    def key(self) -> str:
        """A hash of everything but `index`, equal across processes and machines."""
        content = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "index"}
        if self.system is None and not self.history:  # as in stores of format 1, so that their rows pair with new ones
            del content["system"], content["history"], content["turn"]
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
