"""A job's input in every format, `--prompt-template`, `--ordered`, and the `outrider` command."""

import csv
import datetime
import gzip
import io
import json
import random
import sys
from importlib.metadata import version

import pyarrow
import pyarrow.parquet
import pytest

from runtime.api.jobs.input.records import read_array
from tests.support import ROOT, run_python
from tests.test_jobs import Runner, as_lines

ROWS = [
    {"id": "007", "prompt": 'He said "{hi}", twice;\nthen\tleft', "max_tokens": 9, "note": "1e5"},
    {"id": "7", "prompt": "12", "max_tokens": 1, "note": "null"},
    {"id": "é", "prompt": " héllo ", "max_tokens": 4, "note": ""},
    {"id": "d", "prompt": "=SUM(A1)", "max_tokens": 2, "note": "a,b"},
]


@pytest.fixture
def job(tiny, tmp_path, capfd):
    return Runner(tiny, tmp_path, capfd)


def as_table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=3)
    return file.getvalue()


def run_on(job, name, content, *flags):
    job.input = job.input.with_name(name)
    return job("-i", job.input, *flags, content=content)


CSV = as_table(ROWS)
FORMATS = {
    "in.csv": CSV,
    "in.tsv": as_table(ROWS, delimiter="\t"),
    "in.json": json.dumps(ROWS, indent=2),
    "in.parquet": as_parquet(ROWS),
    "in.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
}
SAVED = {
    "mark and semicolons.CSV": "\ufeff" + as_table(ROWS, delimiter=";"),
    "all quoted.csv": as_table(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "empty rows.csv": "\r\n" + CSV.replace("\r\n", "\r\n,,,\r\n\r\n"),
    "empty columns.csv": CSV.replace("\r\n", ",,\r\n"),
    "windows line breaks in cells.csv": CSV.replace(";\n", ";\r\n"),
    "old mac.csv": CSV.replace("\r\n", "\r"),
    "spaced header.csv": CSV.replace("id,prompt,", "id, prompt , "),
    "data frame numbers.csv": CSV.replace(",9,", ",9.0,"),
    "capitals.csv": CSV.replace("id,prompt,max_tokens", "ID,Prompt,MAX_TOKENS"),
    "a line for Excel.csv": "sep=;\r\n" + as_table(ROWS, delimiter=";"),
    "tabs.csv": FORMATS["in.tsv"],
    "in.csv.gz": gzip.compress(CSV.encode()),
    "one line.json": "\ufeff " + json.dumps(ROWS, separators=(",", ":")),
    "lines.json": as_lines(ROWS),
    "in.json.gz": gzip.compress(json.dumps(ROWS).encode()),
}


@pytest.mark.parametrize("name", FORMATS | SAVED)
def test_each_gives_what_json_lines_does(job, name):
    assert job(content=as_lines(ROWS)) == 0
    expected = job.rows()
    assert run_on(job, name, (FORMATS | SAVED)[name], "--overwrite") == 0 and job.rows() == expected
    assert [row["id"] for row in expected] == ["007", "7", "d", "é"]


@pytest.mark.parametrize("name", FORMATS)
def test_each_resumes_in_order_from_any_byte_and_shards(job, name):
    assert run_on(job, name, FORMATS[name], "--n=2") == 0
    unordered, expected = job.output.read_bytes(), job.rows()
    wanted = [(row["id"], index) for row in ROWS for index in range(2)]

    def order():
        return [(row["id"], row["index"]) for row in map(json.loads, job.output.read_text().splitlines())]

    assert order() != wanted
    for size in (0, *random.Random(0).sample(range(len(unordered)), 2), len(unordered)):
        job.output.write_bytes(unordered[:size])
        assert run_on(job, name, None, "--n=2", "--resume", "--ordered") == 0
        assert job.rows() == expected and order() == wanted
    assert run_on(job, name, None, "--n=2", "--overwrite", "--shard=1/2") == 0
    assert job.rows() == [row for row in expected if row["id"] in ("7", "d")]


def test_ordered_on_standard_output_with_errors_and_openai_rows(job):
    call = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "x", "max_tokens": 1}}
    job.arguments = job.arguments[:-2]
    assert job("--ordered", content=as_lines([ROWS[0], call, {"prompt": ""}, ROWS[0], ROWS[1]])) == 3
    rows = list(map(json.loads, job.stdout.splitlines()))
    assert [row.get("custom_id", row["id"]) for row in rows] == ["007", "c", 2, "007", "7"]
    assert "duplicate" in rows[3]["error"]


def test_a_template_takes_cells_as_text(job):
    assert job(content=as_lines([{"prompt": '{"a"} {n} {0.__class__}: 007'}])) == 0
    (expected,) = job.rows()
    cells = {"the text": "{n} {0.__class__}", "n": "007"}
    flags = "--overwrite", "--prompt-template", '{{"a"}} {the text}: {n}'
    for name, content in {"in.csv": as_table([cells]), "in.jsonl": as_lines([cells])}.items():
        assert run_on(job, name, content, *flags) == 0 and job.rows() == [expected | {"metadata": cells}]
    assert job("--resume", "--prompt-template", "{n}") == 2 and "prompt_template" in job.stderr


def test_conversations_in_each_shape(job):
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    turns = [
        {"from": each, "value": text}
        for each, text in zip(("system", "human", "gpt", "human", "gpt"), "suaux", strict=True)
    ]
    assert job(content=as_lines([{"messages": messages}])) == 0
    expected = [row["token_ids"] for row in job.rows()]
    for name, content in {
        "sharegpt.json": json.dumps([{"conversations": turns}]),
        "in.parquet": as_parquet([{"prompt": messages}]),
        "in.csv": as_table([{"messages": json.dumps(messages)}]),
    }.items():
        assert run_on(job, name, content, "--overwrite") == 0 and [row["token_ids"] for row in job.rows()] == expected


def test_parquets_own_types_come_back_as_text(job):
    assert run_on(job, "in.parquet", as_parquet([{"prompt": b"x", "day": datetime.date(2024, 2, 1)}])) == 0
    assert job.rows()[0]["metadata"] == {"day": "2024-02-01"}


def test_a_row_with_the_wrong_number_of_cells_fails_alone(job):
    assert run_on(job, "in.csv", 'prompt,note\n"a\nb",c\none, two,three\nshort\nlast,d\n') == 3
    assert [row.get("error", "")[:23] for row in job.rows()] == [
        "",
        "line 4: the row has 3 c",
        "line 5: the row has 1 c",
        "",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id;question\n1;a\n", "no column prompt or messages; it has 'id', 'question'"),
        ("in.jsonl", '{"question": "a"}\n', "it has 'question'"),
        ("in.parquet", as_parquet([{"text": "a"}]), "it has 'text'"),
        ("in.csv", "prompt,prompt\na,b\n", "2 columns called 'prompt'"),
        ("in.csv", 'prompt\na\n"never closed\nb\n', "the row at line 3 cannot be read"),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("in.tsv", FORMATS["in.tsv"].encode("utf-16"), "UTF-16"),
        ("in.xlsx", b"PK\x03\x04...", "save its sheet as CSV"),
        ("in.json", FORMATS["in.json"][:-9], "row 4 of the input's array is not valid JSON"),
        ("in.json", FORMATS["in.json"] * 2, "goes on after its JSON array"),
        ("in.jsonl.gz", FORMATS["in.jsonl.gz"][:-12], "damaged or cut off"),
        ("in.parquet", FORMATS["in.parquet"][:-12], "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_bad_file_is_one_message_before_the_model_loads(job, name, content, cause):
    assert run_on(job, name, content, "--model", "/no/such/model") == 2
    assert cause in job.stderr and job.stderr.count("\n") == 1 and not job.output.exists()


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{text} {note}", "no column 'text'; it has 'id', 'prompt'"), ("{note", "not valid"), ("x", "names no column")],
)
def test_a_bad_template(job, template, cause):
    assert run_on(job, "in.csv", CSV, "--model", "/no/such/model", "--prompt-template", template) == 2
    assert cause in job.stderr


def test_parquet_without_pyarrow_says_what_to_install(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert run_on(job, "in.parquet", FORMATS["in.parquet"]) == 2 and "outrider[parquet]" in job.stderr


@pytest.mark.parametrize("piece", [1, 2, 7])
def test_an_array_may_be_cut_into_pieces_anywhere(piece):
    class Trickle(io.StringIO):
        def read(self, size):
            return super().read(min(size, piece))

    records = list(read_array(Trickle(json.dumps([*ROWS, 1234.5e7, ROWS[0]], indent=1))))
    assert [record.fields for record in records] == [*ROWS, {}, ROWS[0]] and "12345000000" in records[4].problem


def test_an_array_has_the_values_of_json_lines():
    text = ' [{"big": 100000000000000000000000, "wide": 1e400, "half": "\\ud800"} ] '
    assert [record.fields for record in read_array(io.StringIO(text))] == json.loads(text)
    assert not list(read_array(io.StringIO("[ ]\n")))
    for damaged in ("[", "[{},]", "[{} {}]", "[1"):
        with pytest.raises(ValueError, match="of the input's array is not valid JSON"):
            list(read_array(io.StringIO(damaged)))


def test_the_extraction_example(tiny):
    done = run_python(ROOT / "examples/extract.py", tiny)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[:2] for row in rows] == [["007", "kettle"], ["008", "lamp"], ["009", "desk"]]
    assert all(row[2] in ("positive", "neutral", "negative") and 1 <= int(row[3]) <= 5 for row in rows)


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ("--version", 0, f"outrider {version('outrider')}"),
        ("", 0, "bench NAME"),
        ("plan --help", 0, "usage: outrider plan"),
        ("bench --help", 0, "interference"),
        ("bench common", 2, "needs one of"),
        ("generate a --model b --prompt c", 2, "given twice"),
        ("fly", 2, "not a command"),
    ],
)
def test_the_outrider_command(words, status, text):
    done = run_python("-m", "runtime", *words.split())
    assert done.returncode == status and text in done.stdout + done.stderr
