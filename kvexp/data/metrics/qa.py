"""The F1 of SQuAD (Rajpurkar et al., 2016) and of HotpotQA (Yang et al., 2018)."""

from kvexp.data.metrics import general, longbench


def squad_f1(prediction: str, reference: str) -> float:
    """SQuAD's translations come in its layout, and its own rule knows neither their punctuation nor their words."""
    english = all(char <= "\u024f" for char in reference if char.isalpha())
    return (longbench.f1 if english else general.f1)(prediction, reference)


def hotpotqa_f1(prediction: str, reference: str) -> float:
    """A yes or no gets no partial credit."""
    found, wanted = longbench.english_words(prediction), longbench.english_words(reference)
    closed = any(words in (["yes"], ["no"], ["noanswer"]) for words in (found, wanted))
    return 0.0 if closed and found != wanted else general.overlap_f1(found, wanted)
