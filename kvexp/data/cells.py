"""Lists and objects inside a table's cell, as JSON, Python, NumPy and so pandas and `datasets` print them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(
    r"""[\s,]*+(?:
        (?P<text> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' )
      | (?P<number> [-+]?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)? (?=[\s,:\]})]) )
      | (?P<word> None|null|nan|NaN|True|true|False|false )
      | (?P<wrapper> (?:array|list|np\.\w+)\( | (?:dtype=(?:\w+|'[^']*')|shape=\([0-9, ]*\))?\) | : )
      | (?P<mark> [\[\]{}] )
      | (?P<other> . ))""",
    re.VERBOSE | re.DOTALL,
)


class Cell(str):
    """Text that may spell a list or an object. Only a field that can be one reads it so: a context may be JSON."""

    @staticmethod
    def of(text: str) -> str:
        return Cell(text) if text[:20].lstrip().startswith(("[", "{")) else text


def _string(literal: str) -> str:
    with suppress(ValueError):
        return json.loads(literal, strict=False)
    with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is
        return ast.literal_eval(literal.replace("\n", "\\n"))


def _items(tokens: Iterator[re.Match[str]], closing: str | None) -> list[Any]:
    items: list[Any] = []
    for token in tokens:
        kind = token.lastgroup or ""
        text = token[kind]
        if kind == "text":
            items.append(_string(text))
        elif kind == "number":
            items.append(text.removesuffix("."))
        elif kind == "word":
            items.append({"true": True, "false": False}.get(text.lower()))
        elif text == "[":
            items.append(_items(tokens, "]"))
        elif text == "{":
            pairs = _items(tokens, "}")
            items.append(dict(zip(map(str, pairs[::2]), pairs[1::2], strict=True)))
        elif text == closing:
            return items
        elif kind != "wrapper" or (text == ":" and closing != "}"):
            raise ValueError(text)
    if closing:
        raise ValueError("unclosed")
    return items


def structure(value: Any) -> Any:
    """The list or object that a cell spells. Anything else, such as `[citation needed]`, comes back as it is."""
    if isinstance(value, Cell):
        with suppress(ValueError, SyntaxError, RecursionError):
            (parsed,) = _items(_TOKEN.finditer(value.strip()), None)
            return parsed
    return value
