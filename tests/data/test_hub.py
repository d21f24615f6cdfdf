"""Each benchmark through `datasets`, on a small folder in the layout that `push_to_hub` publishes."""

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from omegaconf import OmegaConf

from kvexp.data import metrics
from kvexp.data.catalog import BENCHMARKS
from kvexp.data.metrics import score
from kvexp.errors import KvexpError

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def publish(tmp_path):
    def write(subsets):
        repository, configs = tmp_path / "repository", []
        for subset, records in subsets.items():
            folder = "data" if subset == "default" else subset
            (repository / folder).mkdir(parents=True)
            file = repository / folder / "test-00000-of-00001.parquet"
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
            configs.append({"config_name": subset, "data_files": [{"split": "test", "path": f"{folder}/test-*"}]})
        (repository / "README.md").write_text(f"---\n{OmegaConf.to_yaml({'configs': configs})}---\n")
        return repository

    return write


def record(**columns):
    return {"context": "text", "question": "q?", "answer_prefix": "A:", "max_new_tokens": 32} | columns


def scores(rows, prediction):
    return [round(score(row, prediction)) for row in rows]


def test_ruler(load, publish):
    tasks = list(BENCHMARKS["ruler"].metrics)
    path = publish(
        {
            length: [record(context=length, task=task, answer=["one", "two"]) for task in tasks for _ in range(3)]
            for length in ("4096", "8192")
        }
    )
    rows = load("ruler", path=path, length=8192, limit=1)
    assert {row.task: score(row, "ONE") for row in rows} == {task: 100 if "qa" in task else 50 for task in tasks}
    assert {(row.context, row.answer_prefix, row.max_new_tokens) for row in rows} == {("8192", "A:", 32)}
    assert [row.index // 3 for row in rows] == list(range(13))
    assert [row.index for row in load("ruler", path=path, tasks="qa_2")] == [36, 37, 38]


def test_longbench(load, publish):
    path = publish(
        {
            "hotpotqa": [record(task="hotpotqa", answers=["big city", "town"], all_classes=None, length=9)],
            "trec": [record(task="trec", answers=["City"], all_classes=["City", "Date"], length=9)],
        }
    )
    rows = load("longbench", path=path, tasks=["trec", "hotpotqa"])
    assert [(row.index, row.task, row.buckets) for row in rows] == [(0, "hotpotqa", ()), (1, "trec", ())]
    assert scores(rows, "City Date") == [50, 50]
    with pytest.raises(KvexpError, match=r"\(subset narrativeqa\) cannot be loaded.*dataset\.tasks"):
        load("longbench", path=path)


def test_longbench_e_has_length_buckets(load, publish):
    records = [record(task="triviaqa", answers=["x"], all_classes=None, length=n) for n in (3999, 4000, 7999, 8000)]
    rows = load("longbench_e", path=publish({"triviaqa_e": records}), tasks="triviaqa_e")
    assert [row.buckets for row in rows] == [("length/0-4k",), ("length/4-8k",), ("length/4-8k",), ("length/8k-plus",)]
    assert (rows[0].task, score(rows[0], "x\nPassage: more")) == ("triviaqa_e", 100)


def test_longbench_v2(load, publish):
    (row,) = load("longbench_v2", path=publish({"0shot": [record(answer="B", difficulty="hard", length="long")]}))
    assert (row.task, row.buckets) == ("longbench_v2", ("difficulty/hard", "length/long"))
    assert score(row, "The correct answer is (B)") == 100


def test_infinitebench(load, publish):
    options = "Which?\n\nOptions:\nA. load\nB. save\nC. open\nD. close"
    path = publish(
        {
            "passkey": [record(task="passkey", answer=["712"])],
            "code_debug": [record(task="code_debug", question=options, answer=["B"])],
        }
    )
    rows = load("infinitebench", path=path, tasks="passkey,code_debug")
    assert (scores(rows, "712"), scores(rows, "save")) == ([100, 0], [0, 100])


def test_loogle_rows_share_their_context(load, publish):
    path = publish(
        {
            "shortdep_qa": [record(task="shortdep_qa", question=q, answer="red fox") for q in ("a?", "b?")],
            "shortdep_cloze": [record(task="shortdep_cloze", answer='{"<mask-0>": "Bob"}')],
        }
    )
    rows = load("loogle", path=path, tasks="shortdep_qa,shortdep_cloze")
    assert (len({row.context_key for row in rows}), len({row.key for row in rows})) == (1, 3)
    assert (scores(rows, "a quick fox"), scores(rows, "{'<mask-0>': 'Bob'}")) == ([50, 50, 0], [0, 0, 100])
    assert scores(load("loogle", path=path, tasks="shortdep_qa", metric="loogle_bleu_1"), "a quick fox") == [33, 33]


@pytest.mark.parametrize(("name", "context", "answer"), [("aime25", " ", 70), ("math500", "", r"\frac{1}{2}")])
def test_mathematics_needs_no_context(load, publish, name, context, answer):
    (row,) = load(name, path=publish({"default": [record(context=context, answer=answer)]}))
    assert (row.task, row.context, score(row, f"So \\boxed{{{answer}}}.")) == (name, context, 100)


def test_any_dataset_with_a_column_mapping(load, publish):
    records = [{"Text": "t", "question": "q", "answers": {"text": ["a b"]}, "topic": "xy"[n % 2]} for n in range(6)]
    path = publish({"first": records[:1], "second": records})
    columns = {"context": "text", "answer": "answers.text", "task": "topic"}
    rows = load("hub", path=path, subset="second", columns=columns, metric="f1", limit=2)
    assert sorted(row.task for row in rows) == ["x", "x", "y", "y"]
    assert scores(rows, "b c") == [67] * 4
    with pytest.raises(KvexpError, match="row 1: no column 'context' among 'Text'"):
        load("hub", path=path, subset="second")
    with pytest.raises(KvexpError, match=r"cannot be loaded.*'train'|cannot be loaded.*\"train\""):
        load("hub", path=path, subset="second", split="train")


def test_a_copy_made_by_save_to_disk(load, tmp_path):
    table = datasets.Dataset.from_list([record(task="vt", answer=["x"])])
    table.save_to_disk(tmp_path / "ruler" / "4096")
    datasets.DatasetDict({"validation": table}).save_to_disk(tmp_path / "splits")
    (first,) = load("ruler", path=tmp_path / "ruler")
    (second,) = load("hub", path=tmp_path / "splits", split="validation")
    assert (first.task, first.answers, first.key) == ("vt", ("x",), second.key)


def test_a_copy_of_the_wrong_dataset_is_refused(load, publish):
    with pytest.raises(KvexpError, match=r"row 1: no column 'answer'.*alessiodevoto/aime25"):
        load("aime25", path=publish({"default": [record(solution="1")]}))


def test_without_a_local_copy_the_hub_id_is_asked_for_and_no_download_is_counted(load, monkeypatch):
    calls = []

    def unreachable(path, **options):
        calls.append((path, options["data_dir"], options["split"], datasets.config.HF_UPDATE_DOWNLOAD_COUNTS))
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    with pytest.raises(KvexpError, match=r"simonjegou/ruler \(subset 4096\) cannot be loaded: no route.*dataset\.path"):
        load("ruler")
    assert calls == [("simonjegou/ruler", "4096", "test", False)]


def test_a_missing_library_is_reported_before_any_download(load, monkeypatch):
    monkeypatch.setattr(metrics, "find_spec", lambda name: None)
    with pytest.raises(KvexpError, match=r"longbench_rouge needs the library rouge.*\[metrics\]"):
        load("longbench")


def test_every_task_has_a_metric():
    sizes = {name: len(set(benchmark.metrics) - benchmark.on_request) for name, benchmark in BENCHMARKS.items()}
    assert list(sizes.values()) == [13, 16, 13, 1, 12, 4, 1, 1, 12]
    assert {metric for benchmark in BENCHMARKS.values() for metric in benchmark.metrics.values()} <= set(
        metrics.METRICS
    )


def test_scbench(load, publish):
    def conversation(*turns, **columns):
        return [{"id": n, "context": f"text {n}", "multi_turns": list(turns)} | columns for n in range(3)]

    colours = ["red", "blue", "green", "grey"]
    add, halve = "def add(a, b):\n    total = a + b\n    return total", "def halve(x):\n    y = x / 2\n    return y"
    path = publish(
        {
            "scbench_kv": conversation({"input": "a?", "answer": "0a-1b"}, {"input": "b?", "answer": "2c-3d"}),
            "scbench_vt": conversation({"input": "a?", "answer": ["AB", "CD"]}, {"input": "b?", "answer": ["EF"]}),
            "scbench_choice_eng": conversation(
                *({"input": "?", "answer": c, "options": colours} for c in colours[1:3])
            ),
            "scbench_repoqa_and_kv": conversation(
                {"input": "sum", "answer": add, "task": "scbench_repoqa"},
                {"input": "key", "answer": "0a-1b", "task": "scbench_kv"},
                {"input": "half", "answer": halve, "task": "scbench_repoqa"},
            ),
        }
    )

    def one(task):
        return list(load("scbench", path=path, tasks=task, limit=1))

    first, second = one("scbench_kv")
    assert (first.index, first.context, first.max_new_tokens) == (second.index, second.context, 150)
    assert (second.turn, second.history, second.previous.prompt_key) == (1, (("a?", "0a-1b"),), first.prompt_key)
    assert (scores([first, second], "It is 0a-1b."), scores([first], "0A-1B")) == ([100, 0], [0])
    rows = one("scbench_vt")
    assert (scores(rows, "ab"), rows[1].history) == ([50, 0], (("a?", "AB, CD"),))
    rows = one("scbench_choice_eng")
    assert (scores(rows, "B"), scores(rows, "green"), rows[1].history[0][1]) == ([100, 0], [0, 100], "blue")
    rows = one("scbench_repoqa_and_kv")
    assert [row.task.partition(".")[2] for row in rows] == ["repoqa", "kv", "repoqa"]
    assert scores(rows, f"Here:\n```python\n{add}\n```") == [100, 0, 0]


def test_a_folder_of_text_files_is_read_as_dataset_file_reads_them(load, tmp_path):
    for number, answer in enumerate(["1.10", '"007"']):
        (tmp_path / f"test-{number}.jsonl").write_text(f'{{"context": "c", "question": "q", "answer": {answer}}}')
    (tmp_path / "train.jsonl").write_text('{"context": "c", "question": "q", "answer": "other"}')
    assert [(row.index, row.answers) for row in load("hub", path=tmp_path)] == [(0, ("1.10",)), (1, ("007",))]


def test_nested_rows_and_layouts_in_a_table(load, publish):
    qas = [{"question": f"q{n}", "answer": "a"} for n in range(4)]
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    path = publish({"nested": [{"context": "c", "qas": qas}], "chat": [{"messages": chat * 2}] * 3})
    assert len(load("hub", path=path, subset="nested", limit=3)) == 3
    assert [row.turn for row in load("hub", path=path, subset="chat", limit=2)] == [0, 1, 0, 1]
