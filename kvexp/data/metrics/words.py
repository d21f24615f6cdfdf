"""Text as whole words and numbers, so that two spellings of one answer compare equal."""

import unicodedata

import regex

# Scripts written without spaces count by character, and so does Korean, which joins particles to its nouns.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}"
_BY_CHARACTER = rf"[[{UNSPACED}\p{{Hangul}}]&&[\p{{L}}\p{{M}}]]"
_LETTER = rf"[[\p{{L}}\p{{M}}]--{_BY_CHARACTER}]"
_INNER = rf"[{_LETTER}0-9]"

# A dash after a word or number is a hyphen (COVID-19, 1922-26), not a sign.
NUMBER = rf"""
    (?: (?<![{_INNER}\-–)%]) [\-–] \p{{Sc}}? | (?<!{_INNER}) )
    (?: [0-9]++ (?:\.[0-9]++){{2,}}                     # a version, an address or a date
      | [0-9]{{1,2}} (?::[0-9]{{2}})++ (?![0-9])        # a time
      | (?<![0-9]/) [0-9]++ / [0-9]++ (?!/[0-9])        # a fraction
      | (?: [0-9]{{1,3}} (?:,[0-9]{{2}})* (?:,[0-9]{{3}})+ (?![0-9]) | [0-9]++ ) (?:\.[0-9]++)?+
      | (?<![.)]) \.[0-9]++
    )"""
_TOKEN = regex.compile(
    rf"""
    -?[0-9][0-9.]{{0,20}} (?:e-|\^-?) [0-9]++          # a power
    | (?P<number> {NUMBER} )
        (?! {_LETTER}++[0-9] | (?<=0)s\b )             # a unit may follow (5km), but 5a3f and 1990s are words
    | {_BY_CHARACTER}
    | {_INNER}++ (?: (?:_|(?<=[0-9])\.(?=[0-9])|(?<=n)'(?=t\b)) {_INNER}++ )*+ (?: [+\#]++ (?!{_INNER}) )?
    | [+<=>^×÷±≤≥≠]""",
    regex.VERSION1 | regex.VERBOSE,
)
_SPELLINGS = str.maketrans("−‐‑’ʼ⁄٫", "---''/.")


def fold(text: str) -> str:
    """One spelling for each character, and ASCII digits. Case stays."""
    if not text.isascii():
        text = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFKC", text)).translate(_SPELLINGS)
        text = regex.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    return text.replace("{,}", ",")


def plain_number(number: str) -> str:
    """`1,969.0` is `1969`. Leading zeros stay, since `007` is a code."""
    digits = regex.sub(r"[^0-9.:/]", "", number)
    if digits.count(".") == 1:
        whole, _, decimals = digits.partition(".")
        digits = f"{whole or 0}.{decimals}".rstrip("0").rstrip(".")
    elif ":" in digits:
        digits = regex.sub(r"^0(?=[0-9])", "", digits)
    return f"-{digits}" if number[0] in "-–" and digits != "0" else digits


def numbers(text: str) -> list[str]:
    return [plain_number(token["number"]) for token in _TOKEN.finditer(fold(text).casefold()) if token["number"]]


def words(text: str) -> list[str]:
    tokens = _TOKEN.finditer(fold(text).casefold())
    return [plain_number(token["number"]) if token["number"] else token[0] for token in tokens]


def holds(found: list[str], wanted: list[str]) -> bool:
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(found)} "
