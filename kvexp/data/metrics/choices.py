"""Which option a reply chooses, and whether it says yes or no."""

import itertools
import re
import string
from collections.abc import Iterator

from kvexp.data.metrics.words import fold, holds, words

_USUAL_LETTERS = "ABCDEFGHIJ"
_LETTER = re.compile(r"[(\[]?[A-Za-z][.)\]]?")
_MARKER = re.compile(r"(?<![^\s*])[(\[]?([A-Za-z])[.):\]](?:\*\*)?(?=\s|[^\x00-\x7f])|(?<!\S)([A-Z])、")
_ALONE = re.compile(r"(?<![A-Za-zÀ-ž0-9'_/&°-])(?<![A-Za-z]\.)([A-Za-z])(?![A-Za-zÀ-ž0-9'_&+#])")
_CUE_BEFORE = re.compile(
    r"(?:\b(?:answer|(?:correct|right|best|final) (?:option|choice|one|letter)|best|choose|select|pick)"
    r"(?: to [\w ]{1,20}?)?(?: is| was| would be| should be| must be)?|boxed|答案[是为]?|选择?)"
    r"""[\s:=("'\[{$-]*(?:option|choice|letter|\\text\w*)?[\s:("'\[{]*\Z""",
    re.IGNORECASE,
)
_CUE_AFTER = re.compile(r"[)\]]? is (?:the )?(?:correct|right|best|answer)\b")
_DENIED_BEFORE = re.compile(r"(?:\bnot|n't(?: be)?|\bthan|\bneither|\bnor) (?:option )?[(\[]?\Z", re.IGNORECASE)
_DENIED_AFTER = re.compile(r"[)\]]? (?:is|was)(?:n't| not| wrong| incorrect| false)\b")
_HEDGE = re.compile(r"[)\]]?(?:(?:/|,? or )[(\[]?[A-HJ]\b|(?:, ?|,? and )[(\[]?[A-HJ]\b(?![)\]]? (?!or |and )\w))")
_NEVER_AFTER_AN_ARTICLE = r"(?:is|was|and|or|because|as|since|but|would|seems|with|for|which)\b"
_INVENTED_QUESTION = re.compile(r"(?<=\S)\s*\n(?:Question|Q) ?\d*:")

_VERDICT = re.compile(
    r"\b(?:yes or no|true or false|yes/no|true/false|(?P<denied>not |n't )?(?P<word>yes|true|false"
    # Before a noun it is no verdict: "no idea", "no one".
    r"|no(?= *(?:[^\w -]|$|- )| (?:it|its|he|she|they|i|we|you|the|there|this|that|because|since|as|not)\b)))\b",
    re.MULTILINE,
)
_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}


def options(question: str) -> dict[str, list[str]]:
    """The words of each option, by capital letter, from the last run of `A. red B. blue` or `(a) red (b) blue`."""
    text = fold(question)
    runs: list[list[re.Match[str]]] = []
    for marker in _MARKER.finditer(text):
        place = string.ascii_uppercase.index((marker[1] or marker[2]).upper())
        if place == 0:
            runs.append([marker])
        elif runs and place == len(runs[-1]):
            runs[-1].append(marker)
    run = next((run for run in reversed(runs) if len(run) > 1), [])
    ends = [marker.start() for marker in run[1:]] + [len(text)]
    return {
        letter: words(text[marker.end() : end].strip().partition("\n")[0])
        for letter, marker, end in zip(string.ascii_uppercase, run, ends, strict=False)
    }


def letter_of(reference: str, offered: dict[str, list[str]]) -> str | None:
    """The option that a reference names: `B`, `(b)`, `B. blue` or `blue`. With no options in sight, A to J."""
    wanted = words(reference)
    if _LETTER.fullmatch(reference.strip()) and wanted[0].upper() in (offered or _USUAL_LETTERS):
        return wanted[0].upper()
    named = [letter for letter, text in offered.items() if text and wanted in (text, [letter.lower(), *text])]
    return named[0] if len(named) == 1 else None


def _is_option(letter: str, before: str, after: str) -> bool:
    """Not the article, the pronoun, a stray small letter, or the start of `e-mail`."""
    if re.match(r"[.-]\w", after, re.ASCII) or (letter in "aiI" and after.startswith(",")):
        return False
    if re.match(r"[^\w\s]|[^\S\n]*(?:[-:\n]|$|[^\x00-\u024f])", after):
        return True
    if letter in "Aa":
        mid_sentence = letter == "A" and re.search(r"\w,? \Z", before) and not re.match(r" [A-Z]", after)
        return bool(mid_sentence or re.match(f" {_NEVER_AFTER_AN_ARTICLE}", after))
    return letter not in "Ii"


def _mentions(text: str, offered: dict[str, list[str]]) -> Iterator[tuple[str, str, str, bool]]:
    """Each option letter that is not denied, what stands before and after it, and whether its own text follows."""
    for found in _ALONE.finditer(text):
        letter = found[1].upper()
        if letter not in (offered or _USUAL_LETTERS):
            continue
        before, after = text[max(0, found.start() - 80) : found.start()], text[found.end() : found.end() + 200]
        own = offered.get(letter, [])[:8]
        article = found[1] == "a" and after.startswith(" ")  # "a red one", whatever option A may be
        quoted = bool(own) and not article and words(after[: 2 * len(" ".join(own)) + 4])[: len(own)] == own
        denied = _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after)
        if (quoted or _is_option(found[1], before, after)) and not denied:
            yield letter, before, after, quoted


def chosen(reply: str, reference: str, offered: dict[str, list[str]]) -> str | None:
    """The option stated last ("the answer is B"), else the one that opens the reply, else the only one named.

    Where the reference is a letter, so must the choice be, or else the option's text and nothing more: a reply that
    merely reasons about an option has not chosen it.
    """
    text = _INVENTED_QUESTION.split(re.sub(r"[*`]", "", fold(reply)).strip())[0]
    text = re.sub(r"^A: (?=\(?[A-J](?:[.)]|$))", "", text)  # as in "Q: ... A: B"
    stated: list[str | None] = []
    named, quoted, listed, opening = set(), set(), [], None
    for letter, before, after, with_text in _mentions(text, offered):
        named.add(letter)
        if with_text:
            quoted.add(letter)
        if _CUE_BEFORE.search(before) or _CUE_AFTER.match(after):
            stated.append(None if _HEDGE.match(after) else letter)
        elif re.search(r"(?:\A|\n)[ (\[]*\Z", before) and not _HEDGE.match(after):
            opening = opening or (None if before.strip(" ([") else letter)
            listed.append(letter)
    if stated:
        return stated[-1]
    repeats_the_options = listed[:2] == ["A", "B"] or (opening == "A" and len(options(text)) > 1 and len(listed) < 2)
    if opening and not repeats_the_options:
        return opening
    if named:
        return next((letters.pop() for letters in (named, quoted) if len(letters) == 1), None)
    said = words(text)
    by_text = _by_text(said, offered)
    return by_text if by_text and (not _LETTER.fullmatch(reference.strip()) or offered[by_text] == said) else None


def _by_text(found: list[str], offered: dict[str, list[str]]) -> str | None:
    """The only option whose text is there. `dark red` does not also name `red`."""
    there = {letter: text for letter, text in offered.items() if holds(found, text)}
    inside = {inner for inner, outer in itertools.permutations(there, 2) if holds(there[outer], there[inner])}
    left = set(there) - inside
    return left.pop() if len(left) == 1 else None


def is_verdict(reference: str) -> bool:
    return " ".join(words(reference)) in _OPPOSITE


def verdict(reply: str, reference: str) -> str | None:
    """The first yes or no of a reply, or the first true or false: whichever pair the reference is from."""
    (word,) = words(reference)
    for found in _VERDICT.finditer(re.sub(r"[*_`]", "", fold(reply).casefold())):
        if found["word"] in (word, _OPPOSITE[word]):
            return _OPPOSITE[found["word"]] if found["denied"] else found["word"]
    return None
