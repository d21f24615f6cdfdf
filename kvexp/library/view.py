"""A compressed document in a notebook."""

from html import escape
from itertools import pairwise

from kvexp.errors import printable
from kvexp.library.footprint import Footprint
from kvexp.models.prompts import Encoded

MOST_TOKENS = 20_000  # beyond this a notebook grows sluggish


def pieces(encoded: Encoded) -> list[str]:
    """The tokens' texts without overlap: a character goes to the first of its byte pieces."""
    return [encoded.text[max(start, before) : end] for (_, before), (start, end) in pairwise([(0, 0), *encoded.spans])]


def html(summary: str, tokens: list[str], footprint: Footprint) -> str:
    heads, n_heads = footprint.keep.sum((0, 1)).tolist(), footprint.counts.numel()
    spans = "".join(
        f'<span title="token {place}: {count} of {n_heads} heads" '
        f'style="background:rgba(255,160,0,{0.8 * count / max(1, n_heads):.2f})">{_text(text)}</span>'
        for place, (text, count) in enumerate(zip(tokens[:MOST_TOKENS], heads, strict=False))
    )
    rest = f" The first {MOST_TOKENS} tokens are shown." if len(tokens) > MOST_TOKENS else ""
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # or a notebook would typeset what lies between dollar signs
        f"<p>{_text(summary)}. The stronger a token's shade, the more heads keep it.{rest}</p>"
        f'<pre style="white-space:pre-wrap;max-height:30em;overflow:auto">{spans}</pre></div>'
    )


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))
