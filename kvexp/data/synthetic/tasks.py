"""The families. Each writes one row around `size` units of filler; the answers do not depend on `size`."""

import itertools
import string
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from kvexp.data.synthetic.haystack import Haystack, noise, prose
from kvexp.data.synthetic.words import ADJECTIVES, NOUNS


@dataclass(frozen=True, kw_only=True)
class Recipe:
    seed: str
    size: int
    haystack: Haystack | None  # the user's own text
    depth: float | None  # of the needle that is asked for

    def rng(self, purpose: str) -> Random:
        return Random(f"{self.seed}/{purpose}")

    def filler(self, default: Haystack) -> Iterator[str]:
        return (self.haystack or default)(self.rng("filler"))


@dataclass(frozen=True)
class Draft:
    context: str
    question: str
    answer_prefix: str
    answers: Sequence[str]
    history: tuple[tuple[str, str], ...] = ()  # of a conversation, whose last turn this is
    earlier_answers: Sequence[str] = ()  # one for each turn of the history


def _hide(recipe: Recipe, needles: Sequence[str], filler: Iterable[str], *, ordered: bool = False) -> str:
    """Put each needle on a line of its own. `recipe.depth` places the first."""
    rng = recipe.rng("depths")
    depths = [rng.random() for _ in needles]
    if recipe.depth is not None:
        depths[0] = recipe.depth
    if ordered:
        depths.sort()
    pieces = list(itertools.islice(filler, recipe.size))
    for depth, needle in sorted(zip(depths, needles, strict=True), reverse=True):
        place = round(depth * recipe.size)
        line_break = "\n" if place and not pieces[place - 1].endswith("\n") else ""
        if line_break:
            pieces[place - 1] = pieces[place - 1].rstrip(" ") + line_break
        pieces.insert(place, f"{needle}\n")
    return "".join(pieces).rstrip()


def _names(rng: Random, count: int) -> list[str]:
    return [f"{a} {n}" for a, n in zip(rng.sample(ADJECTIVES, count), rng.sample(NOUNS, count), strict=True)]


def _codes(rng: Random, count: int, digits: int = 7) -> list[str]:
    return [str(code) for code in rng.sample(range(10 ** (digits - 1), 10**digits), count)]


def _uuid(rng: Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _needle(name: str, code: str) -> str:
    return f"The access code for the {name} is {code}."


def _coded_text(text: str) -> str:
    return f"Access codes are written somewhere in this text. You will be asked about them.\n\n{text}\n\n"


def _one_of(recipe: Recipe, keys: int, default: Haystack) -> Draft:
    rng = recipe.rng("facts")
    names, codes = _names(rng, keys), _codes(rng, keys)
    return Draft(
        _coded_text(_hide(recipe, list(map(_needle, names, codes)), recipe.filler(default))),
        f"What is the access code for the {names[0]}?",
        f"The access code for the {names[0]} is",
        codes[:1],
    )


def single_key(recipe: Recipe) -> Draft:
    return _one_of(recipe, 1, noise)


def multi_key(recipe: Recipe) -> Draft:
    return _one_of(recipe, 4, prose)


def uuid_keys(recipe: Recipe) -> Draft:
    """The filler is other needles, so nothing in the context is safe to drop."""
    rng = recipe.rng("facts")
    key, value = _uuid(rng), _uuid(rng)
    others = (f"The access code for {_uuid(rng)} is {_uuid(rng)}.\n" for _ in itertools.count())
    return Draft(
        _coded_text(_hide(recipe, [f"The access code for {key} is {value}."], others)),
        f"What is the access code for {key}?",
        f"The access code for {key} is",
        [value],
    )


def multi_value(recipe: Recipe) -> Draft:
    rng = recipe.rng("facts")
    (name,), codes = _names(rng, 1), _codes(rng, 4)
    needles = [f"One access code for the {name} is {code}." for code in codes]
    return Draft(
        _coded_text(_hide(recipe, needles, recipe.filler(prose))),
        f"What are the four access codes for the {name}?",
        f"The access codes for the {name} are",
        codes,
    )


def multi_query(recipe: Recipe) -> Draft:
    rng = recipe.rng("facts")
    names, codes = _names(rng, 4), _codes(rng, 4)
    listed = f"the {', the '.join(names[:-1])} and the {names[-1]}"
    return Draft(
        _coded_text(_hide(recipe, list(map(_needle, names, codes)), recipe.filler(prose))),
        f"What are the access codes for {listed}?",
        f"The access codes for {listed} are",
        codes,
    )


def conversation(recipe: Recipe) -> Draft:
    """Four codes, asked for one turn at a time, so that no single question tells what the cache must keep."""
    rng = recipe.rng("facts")
    names, codes = _names(rng, 4), _codes(rng, 4)
    questions = [f"What is the access code for the {name}?" for name in names]
    prefix = "That access code is"
    return Draft(
        _coded_text(_hide(recipe, list(map(_needle, names, codes)), recipe.filler(prose))),
        questions[-1],
        prefix,
        codes[-1:],
        history=tuple((question, f"{prefix} {code}.") for question, code in zip(questions[:-1], codes, strict=False)),
        earlier_answers=codes[:-1],
    )


def _invented(rng: Random, count: int, alphabet: str, length: int) -> list[str]:
    words: dict[str, None] = {}
    while len(words) < count:
        words["".join(rng.choices(alphabet, k=length))] = None
    return list(words)


_CONSONANTS = "".join(letter for letter in string.ascii_lowercase if letter not in "aeiouy")


def variable_tracking(recipe: Recipe) -> Draft:
    rng = recipe.rng("facts")
    names, (value,) = _invented(rng, 5, _CONSONANTS.upper(), 3), _codes(rng, 1, digits=5)
    chain = [f"Variable {name} = {source}." for name, source in zip(names, [value, *names], strict=False)]
    text = _hide(recipe, chain, recipe.filler(noise), ordered=True)
    return Draft(
        f"Variables are set somewhere in this text, some of them to other variables. Follow them.\n\n{text}\n\n",
        f"Which five variables hold the value {value}?",
        f"The five variables that hold the value {value} are Variable",
        names,
    )


def _rare_words(rng: Random, nouns: Sequence[str]) -> Iterator[str]:
    """Real words while they last, and then invented ones."""
    yield from rng.sample([*nouns, *ADJECTIVES], len(nouns) + len(ADJECTIVES))
    while True:
        yield "".join(rng.choice(_CONSONANTS) + rng.choice("aeiou") for _ in range(4))


def common_words(recipe: Recipe) -> Draft:
    """Ten words occur from 3 to 30 times, as length allows; the others once, or three times in a long list."""
    nouns = recipe.rng("facts").sample(NOUNS, len(NOUNS))
    common_repeats = min(30, 3 + recipe.size // 12)
    rare_repeats = 3 if common_repeats == 30 else 1
    rare = (word for word in _rare_words(recipe.rng("filler"), nouns[10:]) for _ in range(rare_repeats))
    words = nouns[:10] * common_repeats + list(itertools.islice(rare, recipe.size))
    recipe.rng("order").shuffle(words)
    text = " ".join(f"{number}. {word}" for number, word in enumerate(words, start=1))
    return Draft(
        f"Ten of the words in this list come up again and again. Take note of them.\n\n{text}\n\n",
        "Which ten words come up most often in the list? Separate them with commas.",
        "The ten words that come up most often are",
        nouns[:10],
    )


def frequent_words(recipe: Recipe) -> Draft:
    """Counts fall with the square of the rank, as in RULER. The first rank is noise; the next three are the answer."""
    scale = 50 + recipe.size  # from 50 on, the fourth rank outnumbers the fifth
    rng = recipe.rng("facts")
    ranks = ["~", *_invented(rng, max(5, int(scale**0.5)), _CONSONANTS, 4)]
    counts = [scale // rank**2 for rank in range(1, len(ranks) + 1)]
    counts[4] = min(counts[4], counts[3] - 1)
    words = [word for word, count in zip(ranks, counts, strict=True) for _ in range(count)]
    recipe.rng("order").shuffle(words)
    return Draft(
        f"This signal is made of nonsense words and static (~). Count how often each word is sent.\n\n"
        f"{' '.join(words)}\n\n",
        "Leaving out the static, which three words are sent most often?",
        "The three words sent most often are:",
        ranks[1:4],
    )


@dataclass(frozen=True)
class Family:
    write: Callable[[Recipe], Draft]
    max_new_tokens: int  # enough for the answer at one token a digit, with a little to spare


FAMILIES = {
    "niah_single_1": Family(single_key, 12),
    "niah_multikey_1": Family(multi_key, 12),
    "niah_multikey_3": Family(uuid_keys, 40),
    "niah_multivalue": Family(multi_value, 44),
    "niah_multiquery": Family(multi_query, 48),
    "vt": Family(variable_tracking, 32),
    "cwe": Family(common_words, 48),
    "fwe": Family(frequent_words, 24),
    "niah_turns": Family(conversation, 12),
}
