import csv
import gzip
import io
import json
import time
from datetime import datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvexp.data import files, formats
from kvexp.data.formats import jsons, text, workbook
from kvexp.data.limits import MAX_ROW_CHARACTERS
from kvexp.data.metrics import score
from kvexp.errors import KvexpError

RECORDS = [
    {"context": 'Zoë, the owner,\ncalls it "Blue"; so there.', "question": "Who?", "answer": "007"},
    {"context": "# 北京 is the capital <|im_end|> #", "question": " Which, then? ", "answer": "NA"},
    {"context": "'tis C:\\", "question": "How many?", "answer": "1e5"},
]
EXPECTED = [(n, record["context"], record["question"], (record["answer"],)) for n, record in enumerate(RECORDS)]
NAMES = ("context", "question", "answer")
HEADER = "context,question,answer\n"


def table(records=RECORDS, header=NAMES, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(record.values() for record in records)])
    return text.getvalue()


def lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def content(rows):
    return [(row.index, row.context, row.question, row.answers) for row in rows]


SAVED = {
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "clean.jsonl": lines(),
    "clean.json": json.dumps(RECORDS, indent=2),
    "lines.json": lines(),
    "wrapped.json": json.dumps({"version": 1, "rows": RECORDS}),
    "pandas.json": json.dumps({name: {n: record[name] for n, record in enumerate(RECORDS)} for name in NAMES}),
    "bom.csv": "\ufeff" + table(),
    "bom.jsonl": "\ufeff" + lines(),
    "bom.json": "\ufeff" + json.dumps(RECORDS),
    "crlf.csv": table().replace("\n", "\r\n"),
    "crlf.jsonl": lines().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "excel_hint.csv": "sep=;\n" + table(delimiter=";"),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL),
    "headers.csv": table(header=["Context", "QUESTION ", " Answer"]),
    "headers.jsonl": lines([{f"{key.title()} ": value for key, value in record.items()} for record in RECORDS]),
    "blank_rows.csv": "\n" + table(RECORDS[:1]) + "\n,,\n  \n" + table(RECORDS[1:]).removeprefix(HEADER) + ",,\n",
    "blank_rows.jsonl": "\n" + lines().replace("}\n", "}\n \n"),
    "title.csv": 'Question bank, "draft 2\n\n' + table(),
    "padded_title.csv": "Context, and more;;\n;;\n" + table(delimiter=";"),
    "joined.csv": "\ufeff" + table(RECORDS[:1]) + "\ufeff" + table(RECORDS[1:]),
    "index_column.csv": table([{"": 1} | record for record in RECORDS], header=["", *NAMES]),
    "UPPER.CSV": table(),
    "UPPER.JSONL": lines(),
    "odd [name].csv": table(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_rows(read, name):
    assert content(read(name, SAVED[name])) == EXPECTED


def test_parquet(read):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file, row_group_size=2)
    assert content(read("rows.parquet", file.getvalue())) == EXPECTED


def test_format_and_encoding_can_be_named(read):
    data = table(delimiter="\t").encode("utf-16")
    assert content(read("export.txt", data, format="tsv", encoding="utf-16")) == EXPECTED


def test_a_cell_of_over_128_kb(read):
    record = RECORDS[0] | {"context": "A line, with a comma.\n" * 20_000}
    assert read("long.csv", table([record]))[0].context == record["context"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text("ab ,;|\t\n\"'\\#é中\u2028", max_size=8)] * 3), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_delimiter(read, cells, delimiter):
    records = [{"context": f"{c}.", "question": q, "answer": f"{a}."} for c, q, a in cells]
    expected = [(n, record["context"], record["question"], (record["answer"],)) for n, record in enumerate(records)]
    assert content(read("any.csv", table(records, delimiter=delimiter), quotes=True)) == expected
    assert content(read("any.jsonl", lines(records))) == expected


@pytest.mark.parametrize(
    ("written", "answers"),
    [("42", ("42",)), ("1.10", ("1.10",)), ("0", ("0",)), ('[1, "b", ""]', ("1", "b")), ("false", ("false",))],
)
def test_json_numbers_are_answers_as_spelled(read, written, answers):
    assert read("n.jsonl", f'{{"context": "c", "question": "q", "answer": {written}}}')[0].answers == answers


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["a", "\\ud83d\\ude00"]', ("a", "😀")),
        ("['a', \"it's\\xa0\"]", ("a", "it's\xa0")),
        ("['a' 'b'\n 'c']", ("a", "b", "c")),
        ("[1, 2.50]", ("1", "2.50")),
        ("[1969. 1970.]", ("1969", "1970")),
        ("[np.int64(7), np.str_('a'), None]", ("7", "a")),
        ("[{'text': 'a', 'answer_start': 1}\n {'text': 'b', 'answer_start': 2}]", ("a", "b")),
        ('{"<mask-0>": "Bob"}', ('{"<mask-0>": "Bob"}',)),
        ("[1] Smith [2]", ("[1] Smith [2]",)),
        ("[10:30]", ("[10:30]",)),
        ("[1-2]", ("[1-2]",)),
        ("[citation needed]", ("[citation needed]",)),
    ],
)
def test_a_csv_cell_may_list_several_answers(read, cell, answers):
    assert read("list.csv", table([RECORDS[0] | {"answer": cell}]))[0].answers == answers


def test_optional_columns(read):
    rows = read(
        "o.csv", "Context,Question,Answer,Task,Answer Prefix,Max New Tokens\nc,q,a,vt ,It is ,8.0\nc,q,a,,,NA\n"
    )
    assert [(row.task, row.answer_prefix, row.max_new_tokens) for row in rows] == [
        ("vt", "It is ", 8),
        ("default", "", None),
    ]


def test_columns_can_be_mapped_into_nested_objects(read):
    columns = {"context": "passage", "question": "query", "answer": "answers.text"}
    records = [
        {"passage": "p", "query": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}},
        {"passage": "p", "query": "q", "answers": [{"text": "a"}, {"text": "b"}]},
    ]
    rows = read("squad.jsonl", lines(records), columns=columns)
    assert content(rows) == [(0, "p", "q", ("a", "b")), (1, "p", "q", ("a", "b"))]


@pytest.mark.parametrize("answer", ["", " ", None, [], [""]])
def test_an_empty_reference_scores_zero_with_a_warning(read, answer, caplog):
    (row,) = read("empty.jsonl", lines([RECORDS[0] | {"answer": answer}]))
    assert (score(row, "anything"), score(row, "")) == (0, 0)
    assert "empty.jsonl, line 1: the answer is empty" in caplog.text


def test_rows_without_answers_are_unlabelled_only_on_request(read):
    with pytest.raises(KvexpError, match=r"no column 'answer' among 'context', 'question'.*dataset\.metric=none"):
        read("bare.csv", "context,question\nc,q\n")
    (row,) = read("bare.csv", "context,question\nc,q\n", metric="none")
    assert (row.answers, score(row, "anything")) == ((), None)


def test_the_default_metric_follows_ruler_for_its_tasks(read):
    tasks = {"niah_multivalue": 50, "vt": 50, "cwe": 50, "fwe": 50, "qa_1": 100, "mine": 100}
    rows = read("ruler.jsonl", lines([RECORDS[0] | {"task": task, "answer": ["Ann", "Bob"]} for task in tasks]))
    assert {row.task: score(row, "ann") for row in rows} == tasks


def test_a_sample_keeps_each_rows_place_in_the_file(read):
    records = [RECORDS[0] | {"question": str(n), "task": "ab"[n % 2]} for n in range(40)]
    rows = read("many.jsonl", lines(records), limit=3, tasks="b")
    assert [row.task for row in rows] == ["b"] * 3
    assert [row.index for row in rows] == sorted(int(row.question) for row in rows)


GOOD = lines(RECORDS[:1])
BROKEN = {
    "cut.jsonl": (GOOD + "\n" + GOOD[:30], r"line 3, column \d+: not valid JSON"),
    "cut.json": ('[\n{"context": 1,}]', r"line 2, column \d+: not valid JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1: "),
    "list.jsonl": (GOOD + "[1]", "line 2: a row must be an object"),
    "no_key.jsonl": (GOOD + '{"context": "c", "query": "q", "answer": "a"}', "line 2: no column 'question'"),
    "no_key.json": (json.dumps([RECORDS[0], {"text": "c"}]), "row 2: no column 'context' among 'text'"),
    "twice.jsonl": ('{"answer": "a", "answer": "b"}', "line 1: the key 'answer' appears twice"),
    "object.jsonl": (
        lines([RECORDS[0] | {"answer": {"gold": "a"}}]),
        "line 1: answer is an object with the keys 'gold'",
    ),
    "turns.jsonl": (lines([RECORDS[0] | {"question": ["a", "b"]}]), "line 1: question is a list of 2 turns"),
    "columns.json": (json.dumps({name: ["a", "b"] for name in NAMES}), "row 1: context and question are both lists"),
    "unclosed.json": (json.dumps(RECORDS)[:-1], r"line 1, column \d+: not valid JSON"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-20], "is a damaged gzip file"),
    "text.xlsx": (GOOD, "cannot be read as an Excel workbook"),
    "surrogate.jsonl": (json.dumps(RECORDS[0] | {"context": "\ud83d"}), "line 1: context has half of a surrogate"),
    "no_context.csv": (HEADER + "c,q,a\n ,q,a\n", "line 3: the context is empty"),
    "total.csv": (HEADER + "c,q,a\nTotal,,\n", "line 3: the row has neither a question nor an answer"),
    "long_row.csv": (HEADER + '"c\nc",q,a\nc,c,q,a\n', "line 4: the row has 4 cells and the header 3"),
    "short_row.csv": (HEADER + "c,q\n", "line 2: the row has 2 cells"),
    "open_quote.csv": (HEADER + 'c,q,a\n"c,q,a\nc,q,a\n', "line 3: not valid CSV"),
    "twice.csv": ("context,question,answer,Answer\nc,q,a,b\n", "line 1: the columns 'answer' and 'Answer' both"),
    "no_header.csv": ("c,q,a\n", "no header names the columns 'context'"),
    "thousand.csv": ("context;question;answer;max_new_tokens\nc;q;a;1.000\n", "line 2: max_new_tokens is '1.000'"),
    "zero.jsonl": (lines([RECORDS[0] | {"max_new_tokens": 0}]), "line 1: max_new_tokens is '0'"),
    "latin.csv": ((HEADER + "é,q,a\n").encode("cp1252"), "is not utf-8 text.*dataset.encoding"),
    "text.parquet": (GOOD, "cannot be read as Parquet"),
    "header_only.csv": (HEADER, "holds no rows"),
    "nothing.csv": ("", "holds no rows"),
    "nothing.json": ("[]", "holds no rows"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_row_and_cause(read, name):
    data, message = BROKEN[name]
    with pytest.raises(KvexpError, match=f"{name}[,:]? {message}"):
        read(name, data)


def test_an_optional_column_that_was_asked_for_must_exist(read):
    with pytest.raises(KvexpError, match="no column 'topic'"):
        read("rows.jsonl", GOOD, columns={"task": "topic"})


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.json", "huge.csv"])
def test_a_row_past_the_limit_is_refused_within_seconds(load, tmp_path, name):
    context = ("x" * 999 + "\n") * (MAX_ROW_CHARACTERS // 1000 + 1)
    text = f'{HEADER}"{context}",q,a\n' if name.endswith("csv") else json.dumps(RECORDS[0] | {"context": context})
    (tmp_path / name).write_text(text)
    start = time.process_time()
    with pytest.raises(KvexpError, match=r"(line|row) \d: .*at most 32,000,000 characters"):
        load("file", path=tmp_path / name)
    assert time.process_time() - start < 5
    (tmp_path / name).unlink()


def test_json_is_read_across_blocks(read, monkeypatch):
    text = json.dumps(RECORDS, indent=1)
    broken = text.replace('"1e5"', "?")
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(broken)
    for block in range(1, 40):
        monkeypatch.setattr(jsons, "_BLOCK", block)
        assert content(read("blocks.json", text)) == EXPECTED
        with pytest.raises(KvexpError, match=f"line {whole.value.lineno}, column {whole.value.colno}: not valid"):
            read("blocks.json", broken)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_too_many_rows_are_refused_before_any_is_checked(read, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_ROWS", 5)
    write = {"a.jsonl": lines, "a.json": json.dumps, "a.csv": table}[name]
    assert len(read(name, write([RECORDS[0]] * 5))) == 5
    with pytest.raises(KvexpError, match="at most 1,000,000 rows"):
        read(name, write([RECORDS[0] | {"answer": {"not": "text"}}] * 6))


def test_nested_rows_count_towards_the_limit(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 5)
    with pytest.raises(KvexpError, match="line 2: a dataset may have at most"):
        read("nested.jsonl", lines([{"rows": RECORDS}] * 2))


def test_what_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_GZIP_BYTES", 10_000)
    monkeypatch.setattr(workbook, "MAX_WHOLE_FILE", 1000)
    monkeypatch.setattr(jsons, "MAX_JSON_CHARACTERS", 1000)
    with pytest.raises(KvexpError, match="may unpack to at most 10,000 bytes"):
        read("bomb.jsonl.gz", gzip.compress(b" " * 10_001))
    with pytest.raises(KvexpError, match="may unpack to at most 1,000 bytes"):
        read("bomb.xlsx", sheets(rows=[NAMES]))
    with pytest.raises(KvexpError, match="row 1: one JSON value may hold at most 1,000 characters"):
        read("bomb.json", json.dumps({"rows": RECORDS * 10}))


def sheets(shown=(), **tables):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in tables.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for place, number_format in dict(shown).items():
            sheet[place].number_format = number_format
    book.save(file)
    return file.getvalue()


def test_a_worksheet_gives_what_was_typed(read):
    typed = {1969: "1969", 0.1 + 0.2: "0.3", 7: "007", 0.15: "15%", datetime(2024, 1, 2): "2024-01-02", "NA": "NA"}
    rows = [["Question bank"], [], NAMES, *(["c", "q", value] for value in typed)]
    data = sheets({"C6": "000", "C7": "0%"}, notes=[["Read me"]], rows=rows)
    assert [row.answers[0] for row in read("typed.xlsx", data)] == list(typed.values())


def test_a_workbook_that_is_ambiguous_or_has_lost_text(read):
    data = sheets(one=[NAMES, [*"cqa"]], two=[NAMES, [*"cqb"]])
    assert read("two.xlsx", data, sheet="two")[0].answers == ("b",)
    with pytest.raises(KvexpError, match="rows in the sheets one, two; choose one"):
        read("two.xlsx", data)
    with pytest.raises(KvexpError, match="row 2: the cell A2 has 32,767 characters"):
        read("cut.xlsx", sheets(rows=[NAMES, ["x" * 40_000, "q", "a"]]))
    with pytest.raises(KvexpError, match="the cell C2 holds Excel's error #N/A"):
        read("error.xlsx", sheets(rows=[NAMES, ["c", "q", "#N/A"]]))
