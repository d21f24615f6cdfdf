"""Expected values are worked out on paper from each benchmark's definition."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvexp.data.metrics import final_answer, score
from kvexp.data.metrics.registry import METRICS
from kvexp.data.rows import Row

OPTIONS = "Which?\nA. red fox\nB. grey owl\nC. load_data\nD. none"
CLASSES = ("Other location", "location", "Other", "City", "Date")
MASKS = '{"<mask-0>": "Bob Lee", "<mask-1>": "Paris"}'


def row_of(metric, answers):
    return Row(
        index=0,
        task="t",
        context="c",
        question=OPTIONS,
        answer_prefix="",
        answers=(answers,) if isinstance(answers, str) else tuple(answers),
        max_new_tokens=None,
        metric=metric,
        classes=CLASSES,
    )


def scored(metric, prediction, answers):
    return score(row_of(metric, answers), prediction)


CODE = "def add(a, b):\n    total = a + b\n    return total"
CASES = {
    "match": [("It is PARIS.", ["Rome", "paris"], 1), ("Parisian", "Paris", 0)],
    "last_number": [
        ("3 * 6 = 18, so $18.00.", "18", 1),
        ("18 jars in 3 crates", "18", 0),
        ("#### 1,800\n\nQuestion 2", "1800", 1),
        (r"\boxed{-18} in 3 crates", "-18", 1),
        ("#### Step 1\nIt is 18", "18", 1),
        ("none", "none", 0),
    ],
    "squad_f1": [("in the U.S.", "US", 2 / 3), ("北京大学", "北京", 2 / 3)],
    "hotpotqa_f1": [("Yes, it is", "yes", 0), ("Yes.", "yes", 1), ("in Orby", "Orby", 2 / 3)],
    "scbench_value": [("x0a-1bx", "0a-1b", 1), ("0A-1B", "0a-1b", 0)],
    "scbench_choice": [("B, not C", "B", 1), ("C or B", "B", 0), ("The answer is grey owl", "B", 1)],
    "scbench_function": [(f"Here:\n```py\n{CODE}\n```", CODE, 1), ("def add(a, b): pass", CODE, 0)],
    "contains": [
        ("It is PARIS.", ["Rome", "paris"], 1),
        ("Lyon", ["Paris", ""], 0),
        ("12\n34", "1234", 1),  # control characters are removed
        ("首都是北京。", "北京", 1),
        ("cafe\u0301 noir", "café\u00a0noir", 1),
        ("x", "\x01", 0),
    ],
    "contains_all": [("1, 3 and 9", ["1", "2", "3", "4"], 1 / 2), ("ab", ["AB"], 1)],
    "exact_match": [
        (" The Eiffel  Tower!", "eiffel tower", 1),
        ("Eiffel Tower, Paris", "Eiffel Tower", 0),
        ("北京。", "北京", 1),
        ("A.", "A", 1),
        ("the", "A", 0),
        ("-", "+", 0),
        ("35", "-3.5", 0),
        ("3.5", "-3.5", 0),
        ("−3.50.", "-3.5", 1),
        ("1,969", "1969.0", 1),
        ("COVID19", "covid-19", 1),
    ],
    "f1": [
        ("the cat sat down", ["a cat", "dog"], 1 / 2),  # precision 1/3, recall 1
        ("cat cat", "cat", 2 / 3),
        ("北京大学", "北京", 2 / 3),  # by character
        ("नई दिल्ली।", "दिल्ली", 2 / 3),
    ],
    "rouge_l": [
        ("police kill the gunman", "police killed the gunman", 3 / 4),  # the examples of Lin (2004)
        ("the gunman kill police", "police killed the gunman", 1 / 2),
        ("我爱北京", "我在北京", 3 / 4),
    ],
    "boxed": [
        (r"so \boxed{\frac{1}{\sqrt{2}}}.", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{3}, no: \boxed{4}", "4", 1),
        (r"\boxed{3}, no: \boxed{4}", "3", 0),
        (r"\boxed{3}, no: \boxed{3", "3", 0),
        (r"\boxed{\left\{1, 2\right.}", r"\left\{1,2\right.", 1),
        (r"\boxed{x = \dfrac12}", "0.5", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{5\text{ cm}}", "5", 1),
        (r"\boxed{070}", "70", 1),
        (r"\boxed{000}", "0", 1),
        (r"\boxed{700}", "70", 0),
        (r"\boxed{}", "%", 0),
        ("70", "70", 0),
        (r"\boxed{10}", r"10\%", 1),
        (r"\boxed{\frac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{(1, 2)}", "(2,1)", 0),
        (r"\boxed{1{,}000}", r"So it is $\boxed{1000}$.", 1),
    ],
    "longbench_f1": [
        ("The cat, the hat", ["a cat", "dog"], 2 / 3),
        ("北京大学", "北京", 0),  # one word each
        ("a", "a", 0),
    ],
    "longbench_f1_first_line": [("\ncat\ndog dog", "cat", 1)],
    "longbench_f1_zh": [("我来到北京清华大学。", "清华大学", 2 / 5)],  # 我 / 来到 / 北京 / 清华大学
    "longbench_rouge": [
        ("police kill the gunman", "police killed the gunman", 3 / 4),
        ("a a b", "a b", 1),  # this ROUGE counts distinct words
        ("Cat", "cat", 0),
        ("...", "cat", 0),
    ],
    "longbench_rouge_first_line": [("a b\nc d", "a b c d", 2 / 3)],
    "longbench_rouge_zh": [("我来到北京清华大学", "我来到上海", 4 / 7)],  # 2 of 4 and 2 of 3
    "longbench_class": [
        ("City or Date", "City", 1 / 2),
        ("Date\nCity", "City", 0),
        ("Other location", "Other location", 1 / 2),  # "location" is excused, and "Other", which follows it, is not
    ],
    "longbench_number": [
        ("7, or 17, or 7", "7", 2 / 3),
        ("Paragraph 3", "Paragraph 3", 1),
        ("段落4或5", "段落4", 1 / 2),
    ],
    "longbench_code": [("```\n# note\nx = 1\ny = 2", "x = 2", 0.8), ("abc", "abd", 0.67), ("// only", "x", 0)],
    "longbench_v2": [
        ("**The correct answer is (B)**", "B", 1),
        ("The correct answer is B.", "B", 1),
        ("The correct answer is B. The correct answer is (C)", "B", 0),
        ("B", "B", 0),
    ],
    "infinitebench_digits": [("is 712, not 9", "712", 1), ("9, or 712", "712", 0)],
    "infinitebench_word": [('{"k": "0a-1b"}.', "0a-1b", 1), ("0a-1bc", "0a-1b", 0)],
    "infinitebench_speaker": [("likely Ace.", ["ACE ROTHSTEIN", "ACE"], 1), ("Nicky", "ACE", 0)],
    "infinitebench_f1_zh": [("是 北京。", "北京", 4 / 5)],
    "infinitebench_choice": [
        ("Not A but B", "B", 1),
        ("grey owl", "B", 1),
        ("the answer is: grey owl", "B", 1),
        ("the answer is C", "B", 0),
        ("Cats", "B", 0),
        ("maybe B or D", "B", 1),
    ],
    "infinitebench_rouge": [("C d.\nA b.", "a b\nc d", 1), ("a x c", "a b c d", 4 / 7)],  # lines match in any order
    "infinitebench_code_run": [("It returns `-12`.", "-12", 1), ("12 is the value", "12", 0)],
    "infinitebench_code_debug": [("Option C", "C", 1), ("the error is: `load_data`", "C", 1), ("it is A", "C", 0)],
    "infinitebench_math_find": [("it is 88, not 3", "88", 1), ("88.5", "88", 0), ("1.50", "1.5", 1)],
    "infinitebench_math_calc": [("[1, 4, 9, 2]", ["1", "4", "8", "2"], 1 / 2), ("1", ["1", "4"], 1 / 2)],
    "loogle_rouge_1": [("fox red and more", "red fox runs", 2 / 3)],
    "loogle_rouge_2": [("a red fox sleeps", "red fox runs", 1 / 2)],
    "loogle_rouge_l": [("fox red and more", "red fox runs", 1 / 3)],
    "loogle_bleu_1": [("a b x y", "a b", 1 / 2), ("a b", "a b c d", math.exp(-1))],
    "loogle_bleu_4": [("a b c d x", "a b c d e", 1 / 2), ("a b c", "a b c", 0)],
    "loogle_cloze": [
        (" {'<mask-0>': 'Bob', '<mask-1>': 'Paris'}", MASKS, 1 / 2),
        ("Sure: {'<mask-1>': 'Paris'}", MASKS, 0),
        ("dict([('<mask-1>', 'Paris')])", MASKS, 0),  # code is not run
    ],
    "loogle_cloze_partial": [("{'<mask-0>': 'Bob', '<mask-1>': 7}", MASKS, 1 / 2)],
}


@pytest.mark.parametrize("metric", METRICS)
def test_worked_values(metric):
    for library in METRICS[metric].libraries:
        pytest.importorskip(library)
    for prediction, answers, expected in CASES[metric]:
        assert scored(metric, prediction, answers) == pytest.approx(100 * expected, abs=1e-4), prediction
        assert (scored(metric, "", answers), scored(metric, prediction, ""), scored(metric, "", "")) == (0, 0, 0)
        assert scored(metric, prediction, ()) is None


PIECES = [*"aAB7 .\n{}\\'(*-中。\x00", "the", "boxed{", "answer is", "City", MASKS]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(texts, st.lists(texts, min_size=1, max_size=2))
def test_any_text_scores_from_0_to_100(prediction, answers):
    for metric, definition in METRICS.items():
        for library in definition.libraries:
            pytest.importorskip(library)
        assert 0 <= scored(metric, prediction, answers) <= 100, metric


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(*[st.lists(st.sampled_from(["x", "y", "z", "the"]), min_size=1, max_size=30).map(" ".join)] * 2)
def test_rouge_l_equals_googles_on_english(prediction, reference):
    scorer = pytest.importorskip("rouge_score.rouge_scorer")
    tokenizer = pytest.importorskip("rouge_score.tokenizers").DefaultTokenizer()
    expected = scorer.RougeScorer(["rougeL"], tokenizer=tokenizer).score(reference, prediction)["rougeL"].fmeasure
    assert scored("rouge_l", prediction, reference) == pytest.approx(100 * expected)


@pytest.mark.parametrize(
    ("metric", "reference", "groups"),
    [
        ("boxed", "3", [[r"\boxed{0.5}", r"so \boxed{x=\dfrac12}", r"\boxed{2/4}"], [r"\boxed{070}", r"\boxed{70}"]]),
        ("last_number", "3", [["2 and 1,000", "#### 1000.0"], ["1000 and 2"]]),
        ("match", "B", [["(b)", "The answer is B", "grey owl"], ["A."]]),
        ("match", "3", [["It is 5.", "5.0"], ["-5"]]),
        ("match", "yes", [["No, it is not", "no"], ["Yes!"]]),
        ("f1", "x", [["Red  fox", "red fox"], ["owl"]]),
    ],
)
def test_spellings_of_one_answer_vote_together(metric, reference, groups):
    row = row_of(metric, reference)
    votes = [{final_answer(row, prediction) for prediction in group} for group in groups]
    assert [len(vote) for vote in votes] == [1, 1]
    assert len(set.union(*votes) - {None}) == 2
    assert final_answer(row, " ") is None
    assert metric == "f1" or final_answer(row, "I cannot tell") is None
