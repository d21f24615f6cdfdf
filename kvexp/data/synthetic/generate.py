"""`dataset=synthetic`: size each row to the requested length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kvexp.data.catalog import ONE_NEEDLE_TASKS, SYNTHETIC_TASKS, TURNS_TASK
from kvexp.data.rows import Row, spool
from kvexp.data.sampling import sample_size
from kvexp.data.settings import SyntheticSettings
from kvexp.data.synthetic.haystack import from_file
from kvexp.data.synthetic.tasks import FAMILIES, Draft, Recipe
from kvexp.errors import KvexpError

TEMPLATE_TOKENS = 40  # left free for the chat template
_TURN_TOKENS = 20  # and for each earlier turn, whose reply may be the model's own
_MAX_PROBES = 12
_CLOSE_ENOUGH = 0.01  # of the length


def _fit(task: str, recipe: Recipe, length: int, count_tokens: Callable[[str], int]) -> Draft:
    """Nearly the longest draft that fits. Tokens grow almost linearly with size, so a few secant steps find it."""
    family = FAMILIES[task]

    def probe(size: int) -> tuple[Draft, int]:
        draft = family.write(replace(recipe, size=size))
        history = "".join(question + reply for question, reply in draft.history)
        prompt = count_tokens(draft.context + history + draft.question + draft.answer_prefix)
        return draft, prompt + TEMPLATE_TOKENS + _TURN_TOKENS * len(draft.history) + family.max_new_tokens

    best, bare = probe(0)
    if bare > length:
        raise KvexpError(
            f"dataset.length={length} is too small for the task {task}, which needs about {bare} tokens. "
            "Raise it, or leave the task out of dataset.tasks"
        )
    fits, fits_tokens = 0, bare
    too_big, too_big_tokens = None, 0
    size = max(1, min(length // 32, 64))
    for _ in range(_MAX_PROBES):
        draft, tokens = probe(size)
        if tokens <= length:
            best, fits, fits_tokens = draft, size, tokens
        else:
            too_big, too_big_tokens = size, tokens
        spare = length - fits_tokens
        if spare <= _CLOSE_ENOUGH * length or too_big == fits + 1:
            break
        # Aim for the middle of the accepted range, so that a small miss either way still lands in it.
        wanted = spare - _CLOSE_ENOUGH * length / 2
        if too_big is None:
            step = wanted / max((fits_tokens - bare) / fits, 0.5)
        else:
            step = wanted * (too_big - fits) / (too_big_tokens - fits_tokens)
        size = fits + max(1, int(step))
    return best


def _rows(settings: SyntheticSettings, seed: int, count_tokens: Callable[[str], int]) -> Iterator[Row]:
    haystack = from_file(settings.haystack, settings.encoding) if settings.haystack else None
    depths: Sequence[float | None] = list(dict.fromkeys(settings.depths or ())) or [None]
    tasks = (*SYNTHETIC_TASKS, TURNS_TASK) if TURNS_TASK in (settings.tasks or ()) else SYNTHETIC_TASKS
    for number in range(sample_size(settings.limit, settings)):
        for place, task in enumerate(tasks):
            if settings.tasks and task not in settings.tasks:
                continue
            for step, depth in enumerate(depths if task in ONE_NEEDLE_TASKS else [None]):
                recipe = Recipe(seed=f"{seed}/{task}/{number}", size=0, haystack=haystack, depth=depth)
                draft = _fit(task, recipe, settings.length, count_tokens)
                last = Row(
                    index=(number * len(tasks) + place) * len(depths) + step,
                    task=task,
                    context=draft.context,
                    question=draft.question,
                    answer_prefix=draft.answer_prefix,
                    answers=tuple(draft.answers),
                    max_new_tokens=FAMILIES[task].max_new_tokens,
                    metric="contains_all",
                    buckets=() if depth is None else (f"depth/{depth:g}",),
                    history=draft.history,
                    turn=len(draft.history),
                )
                for turn, ((question, _), answer) in enumerate(zip(draft.history, draft.earlier_answers, strict=True)):
                    yield replace(last, question=question, answers=(answer,), history=draft.history[:turn], turn=turn)
                yield last


def generate(settings: SyntheticSettings, *, seed: int, count_tokens: Callable[[str], int]) -> Sequence[Row]:
    return spool(_rows(settings, seed, count_tokens))
