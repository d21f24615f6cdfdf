"""The metrics of SCBench (Li et al., 2024) that are not InfiniteBench's."""

import re

from kvexp.data.rows import Row


def value(prediction: str, reference: str) -> float:
    return float(reference in prediction)


def function(prediction: str, row: Row) -> float:
    """RepoQA's rule (Liu et al., 2024): of the functions asked for, the right one is nearest, at a BLEU of 0.8."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    block = re.search(r"^```\w*\s*\n(.*?)^```", prediction.strip(), re.DOTALL | re.MULTILINE)
    found = (block[1] if block else prediction).split()
    nearness = {
        code: sentence_bleu([code.split()], found, smoothing_function=SmoothingFunction().method4)
        for code in (row.answers[0], *row.classes)
    }
    return float(nearness[row.answers[0]] >= max(0.8, *nearness.values()))
