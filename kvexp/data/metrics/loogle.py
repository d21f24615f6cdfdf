"""The metrics of LooGLE (Li et al., 2023) that need no further download. Its ROUGE is LongBench's, as recall."""

import ast
import warnings


def bleu(prediction: str, reference: str, order: int) -> float:
    """The precision of n-grams of this order alone, with the brevity penalty."""
    from nltk.translate.bleu_score import sentence_bleu

    weights = [float(n == order) for n in (1, 2, 3, 4)]
    with warnings.catch_warnings(action="ignore"):  # one for every order without a match
        return float(sentence_bleu([reference.split()], prediction.split(), weights=weights))


def _entities(text: str) -> dict:
    """`{'<mask-0>': 'Bob'}`, and nothing around it. LooGLE runs the text as code; this only reads it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def cloze(prediction: str, reference: str) -> float:
    found, wanted = _entities(prediction), _entities(reference)
    return sum(mask in found and found[mask] == entity for mask, entity in wanted.items()) / max(1, len(wanted))


def cloze_partial(prediction: str, reference: str) -> float:
    """An entity counts if it shares a word with the right one."""
    found, wanted = _entities(prediction), _entities(reference)
    shared = (set(str(found.get(mask, "")).split()) & set(str(entity).split()) for mask, entity in wanted.items())
    return sum(map(bool, shared)) / max(1, len(wanted))
