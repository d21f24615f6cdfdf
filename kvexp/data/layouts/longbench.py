"""LongBench and LongBench v2 as their authors publish them, without prompts. The instructions here are our own."""

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.layouts.base import Reading, task_named_in, text, with_options
from kvexp.data.layouts.benchmarks import BE_BRIEF
from kvexp.data.records import Record, has, lookup

_METRICS = BENCHMARKS["longbench"].metrics
# What stands between the context and `input`, and LongBench's limit on new tokens.
_PROMPTS = {
    task: (between, new_tokens)
    for tasks, between, new_tokens in (
        ("hotpotqa 2wikimqa musique", BE_BRIEF, 32),
        ("multifieldqa_en", BE_BRIEF, 64),
        ("narrativeqa", BE_BRIEF, 128),
        ("qasper", f"{BE_BRIEF.rstrip()} If the paper does not say, reply: unanswerable\n\n", 128),
        ("multifieldqa_zh", "\n\n请用尽量少的字回答。\n\n", 64),
        ("dureader", "\n\n请依据上文作答。\n\n", 128),
        ("gov_report multi_news", "\n\nSummarise all of the above in about a page.", 512),
        ("qmsum", "\n\nReply in a few sentences, from the meeting above.\n\n", 512),
        ("vcsum", "\n\n请概括以上会议的内容。", 512),
        ("trec lsht", "\n", 64),  # these four go on from their examples
        ("triviaqa", "\n\n", 32),
        ("samsum", "\n\n", 128),
        (
            "passage_count",
            "\n\nSome paragraphs above are repeats. How many different ones are there? Give only the number.",
            32,
        ),
        ("passage_retrieval_en", "\n\nWhich paragraph does this summarise? Reply in the form: Paragraph 7\n\n", 32),
        ("passage_retrieval_zh", "\n\n下面的摘要对应哪个段落？请按这种格式回答：段落7\n\n", 32),
        ("lcc repobench-p", "", 64),
    )
    for task in tasks.split()
}


def longbench(record: Record, source: str) -> Reading | None:
    if not has(record, "input", "context", "answers"):
        return None
    task = text(record, "dataset").strip().lower() if has(record, "dataset") else task_named_in(source, _METRICS)
    if task not in _METRICS:
        return None
    between, new_tokens = _PROMPTS[task.removesuffix("_e")]
    fields = {"task": task, "max_new_tokens": new_tokens}
    if not has(record, "question"):  # prepared copies have their prompts
        opening = "Write the next line of this code.\n" if _METRICS[task] == "longbench_code" else ""
        fields |= {"context": opening + text(record, "context") + between, "question": lookup(record, "input")}
    return Reading(fields, _METRICS[task])


def longbench_v2(record: Record, source: str) -> Reading | None:
    columns = [f"choice_{letter}" for letter in "ABCD"]
    if not has(record, *columns, "context", "question"):
        return None
    fields = {"task": "longbench_v2", "max_new_tokens": 128}
    if not has(record, "max_new_tokens"):  # prepared copies have their prompts
        question = with_options(text(record, "question"), [text(record, column) for column in columns])
        fields["context"] = f"{text(record, 'context')}\n\n"
        fields["question"] = f"{question}\n\nReply in the form: The correct answer is (X)"
    return Reading(fields, "longbench_v2")
