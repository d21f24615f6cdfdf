"""SCBench (Li et al., 2024): one context, and `multi_turns` of `input` and `answer`. The instructions are our own."""

from typing import Any

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.cells import structure
from kvexp.data.layouts.base import Reading, task_named_in, text, with_options
from kvexp.data.records import ABSENT, Record, RecordError, as_text, has, lookup

_METRICS = BENCHMARKS["scbench"].metrics
_TURN_METRICS = _METRICS | {"scbench_passkey": "infinitebench_digits"}
# What stands before the context, and SCBench's limit on new tokens (the larger, where a conversation mixes tasks).
_PROMPTS = {
    "scbench_kv": ("You will be asked for the values of keys in this JSON object.\n\n", 150),
    "scbench_prefix_suffix": ("", 150),
    "scbench_vt": ("", 30),
    "scbench_repoqa": (
        "You will be given descriptions of functions in this code. Copy each one out, fenced by ```.\n\n",
        1024,
    ),
    "scbench_qa_eng": ("You will be asked about this book. Answer in as few words as possible.\n\n", 40),
    "scbench_qa_chn": ("接下来会问到这本书的内容，请简短作答。\n\n", 40),
    "scbench_choice_eng": ("You will be asked about this book. Answer with the letter of an option.\n\n", 40),
    "scbench_many_shot": ("", 10),
    "scbench_mf": ("You will be asked about these numbers. Answer with a number alone.\n\n", 5),
    "scbench_summary": ("", 200),
    "scbench_summary_with_needles": ("", 800),
    "scbench_repoqa_and_kv": ("", 1024),
}


def _turn(turn: Any) -> tuple[str, Any, str]:
    """The question, the reference, and the reply that later turns see."""
    question, answer, options = text(turn, "input"), lookup(turn, "answer"), lookup(turn, "options")
    if answer is ABSENT:
        raise RecordError("a turn of multi_turns has no 'answer'")
    reply = ", ".join(as_text(part, "answer") for part in (answer if isinstance(answer, list) else [answer]))
    if not (isinstance(options, list) and options):
        return question, answer, reply
    options = [as_text(option, "options") for option in options]
    if reply not in options:
        raise RecordError(f"the answer {reply[:60]!r} is none of its turn's options")
    return with_options(question, options), chr(ord("A") + options.index(reply)), reply


def scbench(record: Record, source: str) -> Reading | None:
    turns = structure(lookup(record, "multi_turns"))
    if turns is ABSENT or has(record, "question"):
        return None
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise RecordError("multi_turns must be a list of objects, each with an input and an answer")
    questions, answers, replies = map(list, zip(*map(_turn, turns), strict=True))
    task = task_named_in(source, _METRICS)
    opening, new_tokens = _PROMPTS.get(task or "", ("", None))
    context = text(record, "input" if has(record, "input") and not has(record, "context") else "context")
    fields = {"context": f"{opening}{context}\n\n", "question": questions, "answer": answers}
    kinds = [as_text(turn.get("task") or task, "task") for turn in turns]
    subtasks = None
    if task and set(kinds) != {task} and set(kinds) <= set(_TURN_METRICS):
        subtasks = [(f"{task}.{kind.removeprefix('scbench_')}", _TURN_METRICS[kind]) for kind in kinds]
    return Reading(
        fields | {"task": task, "max_new_tokens": new_tokens},
        replies=replies,
        subtasks=subtasks,
        classes=[reply for reply, kind in zip(replies, kinds, strict=True) if kind == "scbench_repoqa"],
    )
