"""What kind of text each token covers."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache


def _is_content(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM"  # letters, digits, combining marks


@lru_cache(maxsize=2**16)
def _kind(text: str) -> str:
    categories = {unicodedata.category(character)[0] for character in text}
    if categories & {"L", "M"}:
        return "words"
    return "numbers" if "N" in categories else "punctuation" if text.strip() else "whitespace"


def token_kinds(texts: Sequence[str]) -> list[str]:
    """words, numbers, punctuation, whitespace or joiners, from the text that each token covers.

    A joiner has no whitespace and stands between letters or digits, as in a UUID, `3.14`, `10:30` or `1,000`.
    """
    kinds = [_kind(text) for text in texts]
    for i in range(1, len(texts) - 1):
        before, after = texts[i - 1][-1:], texts[i + 1][:1]
        tight = kinds[i] == "punctuation" and not any(character.isspace() for character in texts[i])
        if tight and before and after and _is_content(before) and _is_content(after):
            kinds[i] = "joiners"
    return kinds
