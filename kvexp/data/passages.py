"""`dataset=text`: any text, cut into a context and the continuation whose perplexity is measured."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import regex

from kvexp.data.formats.text import open_text
from kvexp.data.limits import MAX_ROWS, MAX_WHOLE_FILE, TOO_MANY
from kvexp.data.metrics.words import UNSPACED
from kvexp.data.rows import Row, spool
from kvexp.data.sampling import select
from kvexp.data.settings import TextSettings
from kvexp.errors import KvexpError

TASK = "text"
Count = Callable[[str], int]

_SPARE = 1.1  # a passage has this many times the characters that its tokens should need
_SAMPLES, _SAMPLE_CHARACTERS = 8, 500
# Where tokenizers start a token: at the space before a word, or at a character of a script without spaces.
_BOUNDARY = regex.compile(rf"(?<=\S)\s|(?!\p{{M}})[{UNSPACED}]")
_LONGEST_WORD = 50


def _files(settings: TextSettings) -> list[Path]:
    root = Path(settings.path)
    if root.is_file():
        return [root]
    visible = (
        file for file in root.rglob(settings.pattern) if not re.search(r"(^|/)\.", file.relative_to(root).as_posix())
    )
    files = list(itertools.islice(filter(Path.is_file, visible), MAX_ROWS + 1))
    if len(files) > MAX_ROWS:
        raise KvexpError(f"{root}: {TOO_MANY}; choose fewer files with dataset.pattern")
    if not files:
        raise KvexpError(f"{root} has no file that matches dataset.pattern={settings.pattern}")
    return sorted(files)


def _read(file: Path, settings: TextSettings) -> str:
    hint = "" if file == Path(settings.path) else ". To leave files out, set dataset.pattern, such as '*.txt'"
    try:
        with open_text(str(file), settings.encoding) as opened:
            text = opened.read(MAX_WHOLE_FILE + 1)
        if "\0" in text:
            raise KvexpError(
                f"{file} is not {settings.encoding} text, since it holds NUL characters; see dataset.encoding"
            )
        if len(text) > MAX_WHOLE_FILE:
            raise KvexpError(f"{file}: a text may hold at most {MAX_WHOLE_FILE:,} characters; split it")
    except KvexpError as error:
        raise KvexpError(f"{error}{hint}") from None
    return text.rstrip()


def _boundary(text: str, start: int) -> int:
    found = _BOUNDARY.search(text, start, start + _LONGEST_WORD)
    return found.start() if found else min(start, len(text))


def _passage_characters(text: str, tokens: int, count: Count) -> int:
    """Judged from a few samples, so that only the rows that are chosen get tokenised."""
    if len(text) <= tokens:
        return max(1, len(text))
    step = max(_SAMPLE_CHARACTERS, len(text) // _SAMPLES)
    sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in range(0, len(text), step))
    return min(len(text), round(_SPARE * tokens * len(sample) / max(1, count(sample))))


def _cut(passage: str, settings: TextSettings, count: Count) -> tuple[str, str]:
    """The continuation is the end of the passage, and at most half of it. The context is what fits before it."""
    first = max(
        len(passage) // 2 if len(passage) < 64 * settings.continuation else 0, len(passage) - 32 * settings.continuation
    )
    starts = range(first, len(passage))
    place = bisect.bisect_left(
        starts, True, key=lambda start: count(passage[_boundary(passage, start) :]) <= settings.continuation
    )
    split = _boundary(passage, first + place)
    context = passage[:split].lstrip()
    while (tokens := count(context)) > settings.length:
        context = context[_boundary(context, max(1, len(context) * (tokens - settings.length) // tokens)) :].lstrip()
    return context, passage[split:]


def load_text(settings: TextSettings, *, seed: int, count_tokens: Count) -> Sequence[Row]:
    passages: list[tuple[Path, int, int]] = []
    for file in _files(settings):
        text = _read(file, settings)
        size = _passage_characters(text, settings.length + settings.continuation, count_tokens)
        if len(passages) + len(text) // size > MAX_ROWS:
            raise KvexpError(f"{settings.path}: {TOO_MANY}; raise dataset.length, or use less text")
        if _BOUNDARY.search(text, len(text) // 2) or len(text) > _LONGEST_WORD:  # one word has no continuation
            passages += [(file, start, start + size) for start in range(0, len(text) - size + 1, size)]
    chosen = select(itertools.repeat(TASK, len(passages)), settings, seed=seed, source=settings.path)

    def rows() -> Iterator[Row]:
        for file, indices in itertools.groupby(chosen, key=lambda index: passages[index][0]):
            text = _read(file, settings)
            for index in indices:
                start, end = (place and _boundary(text, place) for place in passages[index][1:])
                context, continuation = _cut(text[start:end].rstrip(), settings, count_tokens)
                if context and continuation:
                    yield Row(
                        index=index,
                        task=TASK,
                        context=context,
                        question="",
                        answer_prefix="",
                        answers=(continuation,),
                        max_new_tokens=settings.continuation,
                        metric=settings.metric,
                    )

    if not (spooled := spool(rows())):
        raise KvexpError(f"{settings.path} holds too little text for a context and a continuation")
    return spooled
