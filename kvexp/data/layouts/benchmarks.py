"""The files of RULER's generator, SQuAD, HotpotQA, GSM8K and MATH. The instructions added here are our own."""

import re

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.cells import structure
from kvexp.data.layouts.base import UNLABELLED, Reading, task_named_in, text
from kvexp.data.records import ABSENT, Record, RecordError, as_text, has, lookup

BE_BRIEF = "\n\nAnswer in as few words as possible.\n\n"
_RULER_QA = "Answer the question based on the given documents"
# Words of its question, and RULER's limit on new tokens, for each family but the needles.
_RULER_FAMILIES = {
    "qa": (_RULER_QA, 32),
    "vt": ("variables that are assigned", 30),
    "cwe": ("most common words", 120),
    "fwe": ("most frequently appeared", 50),
}


def ruler(record: Record, source: str) -> Reading | None:
    """`input` ends with the question, which is cut off so that the press does not see it."""
    if not (has(record, "input", "outputs") and (has(record, "index") or has(record, "length"))):
        return None
    prompt = text(record, "input")
    start = prompt.rfind(f"\n{_RULER_QA}") + 1 or prompt.rstrip().rfind("\n") + 1 or len(prompt)
    families = ((name, tokens) for name, (cue, tokens) in _RULER_FAMILIES.items() if cue in prompt[start:])
    family, new_tokens = next(families, ("niah", 128))
    fields = {"task": task_named_in(source, BENCHMARKS["ruler"].metrics) or family, "max_new_tokens": new_tokens}
    if not has(record, "answer"):
        fields["answer"] = lookup(record, "outputs")
    if not has(record, "context"):
        fields |= {"context": prompt[:start]} | ({} if has(record, "question") else {"question": prompt[start:]})
    return Reading(fields, "contains" if family == "qa" else "contains_all", uses=("input", "outputs"))


def squad(record: Record, source: str) -> Reading | None:
    if not has(record, "context", "question", "answers"):
        return None
    spans = structure(lookup(record, "answers"))
    if not (has(record, "is_impossible") or (spans and lookup(spans, "answer_start") is not ABSENT)):
        return None
    if has(record, "answer"):  # mapped by the user, whose prompt stays as it is
        return Reading(metric="squad_f1")
    answer = lookup(spans, "text")
    # Nothing in the prompt offers a way to abstain, so the unanswerable questions of SQuAD 2.0 have no score.
    return Reading({"context": text(record, "context").rstrip() + BE_BRIEF, "answer": answer or UNLABELLED}, "squad_f1")


def hotpotqa(record: Record, source: str) -> Reading | None:
    """The context is [[title, sentences], ...], and on the Hub {title: [...], sentences: [...]}."""
    if not has(record, "context", "question"):
        return None
    context = lookup(record, "context")
    context = structure(context) if has(record, "supporting_facts") else context
    if isinstance(context, dict) and has(context, "title", "sentences"):
        titles, bodies = lookup(context, "title"), lookup(context, "sentences")
        if not (isinstance(titles, list) and isinstance(bodies, list) and len(titles) == len(bodies)):
            raise RecordError("the context needs as many lists of sentences as titles")
        context = [*map(list, zip(titles, bodies, strict=True))]
    if not (isinstance(context, list) and context):
        return None
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], list) for pair in context):
        return None
    passages = (
        f"{as_text(title, 'context')}\n{' '.join(as_text(sentence, 'context').strip() for sentence in sentences)}"
        for title, sentences in context
    )
    return Reading({"context": "\n\n".join(passages) + BE_BRIEF}, "hotpotqa_f1")


def gsm8k(record: Record, source: str) -> Reading | None:
    """The answer is a worked solution that ends in `#### 18`."""
    solution = lookup(record, "answer")
    final = isinstance(solution, str) and re.search(r"(?:^|\s)#### *(-?[0-9][0-9,.]*)\s*$", solution[-100:])
    return Reading({"answer": final[1], "max_new_tokens": 512}, "last_number") if final else None


def math(record: Record, source: str) -> Reading | None:
    """MATH, MATH-500 and AIME: a problem, with an answer or a solution that has it in a box."""
    if not has(record, "problem") or has(record, "question"):
        return None
    answer = lookup(record, "answer" if has(record, "answer") else "solution")
    question = f"{text(record, 'problem')}\n\nWork it out, and put the final answer in \\boxed{{}}."
    return Reading(
        {"question": question, "answer": answer, "max_new_tokens": 4096},
        "boxed",
        ("problem", "solution", "url", "year"),
    )
