"""What a job's input means: tables as tools write them, settings and data, conversations, and limits."""

import csv
import gzip
import io
import json
import random
import re
import tracemalloc
from contextlib import closing

import pyarrow
import pyarrow.parquet
import pytest

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input import delimited, parquet_limits, records
from runtime.api.jobs.input.file import InputFile
from runtime.api.jobs.output.formats import format_named_by, read_rows
from runtime.api.jobs.resuming.upgrade import upgraded
from runtime.api.jobs.rows import parse_record
from runtime.api.jobs.settings import Rules, rules_for
from runtime.api.text.chat import ChatTemplate
from runtime.api.text.literal import LiteralEncoder
from runtime.api.text.tokenizer import Tokenizer
from runtime.model.loading.describe import load_config
from tests.support import ROOT
from tests.test_job_formats import as_table
from tests.test_jobs import Runner, as_lines


@pytest.fixture
def job(tiny, tmp_path, capfd):
    return Runner(tiny, tmp_path, capfd)


@pytest.fixture
def read(tmp_path):
    """The rows of a file, with no engine."""

    def rows_of(name, content, template=None, chat=False, rules=None, **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        columns = Columns(template)
        rules = rules or rules_for(columns, **flags)
        with closing(InputFile(str(tmp_path / name))) as file:
            return [parse_record(record, chat, None, rules, columns) for record in file.records(columns, rules)]

    return rows_of


@pytest.fixture
def tokenizer(tiny):
    return Tokenizer.load(load_config(str(tiny)))


def meanings(rows):
    return [(row.id, row.error, row.prompt, row.sampling, row.metadata) for row in rows]


def prompts(rows):
    return [row.error or row.prompt["prompt"] for row in rows]


def as_parquet(table, **options):
    file = io.BytesIO()
    table = pyarrow.Table.from_struct_array(pyarrow.array(table)) if isinstance(table, list) else pyarrow.table(table)
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


def plain_tsv(texts):
    return "id\tprompt\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize(
    "texts",
    [['"Stop," she said', "b"], ['"never closed', "b"], ['"Title"', 'say "hi"'], ['"a', 'b 9"', 'a 5" nail']],
)
def test_quotes_are_text_in_a_tsv_that_shows_it(read, texts):
    assert prompts(read("in.tsv", plain_tsv(texts))) == texts


@pytest.mark.parametrize("one_column", [False, True])
def test_a_tsv_that_could_be_read_two_ways_is_refused(read, one_column):
    texts = ["first", '"Tis so', "second", 'a pipe of 3"']
    content = "\n".join(["prompt", *texts]) if one_column else plain_tsv(texts)
    with pytest.raises(ValueError, match=r"the quote on line 3 .* --no-tsv-quotes"):
        read("in.tsv", content)
    assert prompts(read("in.tsv", content, tsv_quotes=False)) == texts
    assert len(read("in.tsv", content, tsv_quotes=True)) == 2


def test_a_cell_of_several_lines_needs_a_sign_of_quoting(read):
    assert prompts(read("in.tsv", 'id\tprompt\n1\t"say ""a""\n\tthen b"\n')) == ['say "a"\n\tthen b']
    with pytest.raises(ValueError, match="the quote on line 2"):
        read("in.tsv", 'id\tprompt\n1\t"a\na short row\n3\tb"\n')


def test_a_tsv_gives_all_its_rows_or_is_refused(read):
    draw, refused = random.Random(0), 0
    for _ in range(300):
        quoted = draw.random() < 0.5
        pieces = ["a", "a", " b", ",", '"', *["\n", "\t"] * quoted]
        texts = ["".join(draw.choices(pieces, k=3)) + draw.choice('ab"') for _ in range(4)]
        rows = [{"id": number, "prompt": text} for number, text in enumerate(texts)]
        try:
            found = prompts(read("in.tsv", as_table(rows, dialect=csv.excel_tab) if quoted else plain_tsv(texts)))
        except ValueError as error:
            assert "line" in str(error)
            refused += 1
            continue
        assert found == texts if quoted else len(found) == len(texts)
    assert refused < 15


CLEAN_CSV = 'id,prompt,max_tokens\n1,hi,3\n2,"hello, ""you""",4\n'


@pytest.mark.parametrize(
    "content",
    [
        'id, prompt, max_tokens\n1, hi, 3\n2, "hello, ""you""", 4\n',
        'id,prompt,max_tokens\n1,hi,3\n2, "hello, ""you""", 4\n',
        CLEAN_CSV.replace("max_tokens", "Max Tokens"),
        CLEAN_CSV.replace("id,prompt,max_tokens", "ID,Prompt,Max Tokens"),
        "Prompts, made by Ann, in May\n" + CLEAN_CSV,
        "Prompts for May\n" + CLEAN_CSV,
        '"Prompts, May",,\nBy: Ann,,\n,,\n' + CLEAN_CSV,
        "Made by Ann, Bo, Cy, and Di\n\n" + CLEAN_CSV,
    ],
)
def test_a_csv_as_people_type_it(read, content):
    assert meanings(read("in.csv", content)) == meanings(read("clean.csv", CLEAN_CSV))


def test_a_title_above_one_column(read):
    assert prompts(read("in.csv", "My questions\nprompt\nhi\n")) == ["hi"]


def test_a_cell_that_says_prompt_is_no_header(read):
    with pytest.raises(ValueError, match="it has 'kind', 'text'"):
        read("in.csv", "kind,text\nprompt,\nreply,hi\n")
    with pytest.raises(ValueError, match="it has 'word', 'kind'"):
        read("in.csv", "word,kind\nslow,adjective\nprompt,adjective\nrun,verb\n")


@pytest.mark.parametrize("name", ["in.jsonl.gz", "in.csv.gz", "in.txt.gz", "in.parquet"])
def test_a_file_that_is_cut_anywhere_is_refused(read, name):
    whole = as_parquet([{"prompt": "a"}]) if "parquet" in name else gzip.compress(b'{"prompt": "a"}\n')
    for size in range(len(whole)):
        with pytest.raises(ValueError, match=r"damaged or cut off|cannot be read as Parquet"):
            read(name, whole[:size])


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def test_parquet_gives_what_json_lines_does(read):
    rows = [
        {"messages": [{"role": "user", "content": "a", "name": "Ann"}], "tools": [tool("f", city={"type": "string"})]},
        {"messages": [{"role": "user", "content": "b"}], "tools": [tool("g", days={"minimum": 1}), tool("h")]},
        {"prompt": "c", "guided_json": {"properties": {"x": {"enum": [1]}}}, "logit_bias": {"5": 1.5}, "at": {"a": 1}},
        {"prompt": "d", "guided_json": {"properties": {"y": {"const": 2}}}, "logit_bias": {"6": 2.5}, "at": {"b": 2}},
    ]
    assert meanings(read("in.parquet", as_parquet(rows))) == meanings(read("in.jsonl", as_lines(rows)))


def test_parquets_json_type_holds_values(read):
    """`datasets` and DuckDB store values so when they differ in shape from row to row."""
    row = {"messages": [{"role": "user", "content": "a"}], "guided_json": {"const": None}}
    message, schema = (
        pyarrow.array([json.dumps(each)], pyarrow.json_()) for each in (*row["messages"], row["guided_json"])
    )
    table = {"messages": pyarrow.ListArray.from_arrays([0, 1], message), "guided_json": schema}
    assert meanings(read("in.parquet", as_parquet(table))) == meanings(read("in.jsonl", as_lines([row])))


def test_no_unused_column_fails_a_row(read):
    nanoseconds = pyarrow.timestamp("ns")
    columns = {
        "prompt": pyarrow.array(["a"]).dictionary_encode(),
        "top_p": [float("nan")],
        "score": [float("nan")],
        "scores": [[1.0, float("inf")]],
        "at": pyarrow.array([10**9 + 1], nanoseconds),
        "log": pyarrow.array([[{"at": 10**9 + 1}]], pyarrow.list_(pyarrow.struct({"at": nanoseconds}))),
        "never": pyarrow.array([3_000_000], pyarrow.date32()),
        "thumbnail": [b"\xff\xd8"],
        "counts": pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "__index_level_0__": [9],
    }
    at = "1970-01-01 00:00:01.000000001"
    metadata = {"scores": [1, None], "at": at, "log": [{"at": at}], "never": "10183-09-21", "thumbnail": "/9g="}
    rows = read("in.parquet", as_parquet(columns))
    assert meanings(rows) == [(0, None, {"prompt": "a"}, {}, metadata | {"counts": {"a": 1}})]
    assert "'thumbnail' holds" in read("in.parquet", as_parquet(columns), "{thumbnail}")[0].error
    assert read("in.jsonl", '{"prompt": "a", "score": NaN}')[0].metadata == {"score": None}


def test_beside_a_template_everyday_names_are_data(read):
    cells = {"town": "Oslo", "temperature": "4", "n": "12", "seed": "oat", "stop": "Main St", "system": "metric"}
    cells["tools"] = "saw"
    content = as_table([cells | {"max_tokens": 5}])
    (row,) = read("in.csv", content, "{town}", chat=True)
    assert (row.sampling, row.metadata, len(row.prompt["messages"])) == ({"max_tokens": 5}, cells, 1)
    (row,) = read("in.csv", content, "{n} facts", chat=True, setting_columns=["n", "temperature", "system"])
    assert row.sampling == {"max_tokens": 5, "n": 12, "temperature": 4}
    assert [message["content"] for message in row.prompt["messages"]] == ["metric", "12 facts"]
    (row,) = read("in.csv", as_table([{"town": "Oslo", "tools": json.dumps([tool("f")])}]), "{town}", chat=True)
    assert row.prompt["tools"] == [tool("f")]


def test_setting_columns_are_part_of_the_job(job, tmp_path):
    job.input = tmp_path / "in.csv"
    job.arguments += ["-i", job.input, "--prompt-template={town}"]
    assert job(content="town,n\nOslo,3\n") == 0 and len(job.rows()) == 1
    assert job("--resume", "--setting-columns", "n") == 2 and "the column 'n' as data" in job.stderr
    assert job("--overwrite", "--setting-columns", "n") == 0 and len(job.rows()) == 3
    assert job("--resume") == 2 and "setting_columns" in job.stderr
    assert job("--overwrite", "--setting-columns", "town") == 2 and "not a setting" in job.stderr


def test_a_column_that_only_looks_like_a_setting_is_data(read):
    cells = {"Temperature": "19", "N": "3", "Best of": "5", "max_length": "40", "regex": "b+"}
    assert meanings(read("in.csv", as_table([{"prompt": "a"} | cells]))) == [(0, None, {"prompt": "a"}, {}, cells)]
    (row,) = read("in.csv", "prompt,guided_tour\na,yes\n", metadata_columns=["guided_tour"])
    assert row.metadata == {"guided_tour": "yes"} and row.error is None


def test_settings_under_other_names(read):
    (row,) = read("in.csv", "prompt,regex,enable_thinking\na,12,FALSE\n", setting_columns=["regex"])
    assert row.sampling == {"structured_outputs": {"regex": "12"}}
    assert row.prompt["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_system_field_is_the_system_message(read):
    user, system = {"role": "user", "content": "a"}, {"role": "system", "content": "12"}
    rows = [
        {"prompt": "a", "system": "12"},
        {"prompt": "a", "system_prompt": "12"},
        {"messages": [user], "system": "12"},
        {"messages": [system, user], "system": "12"},
        {"conversations": [{"from": "human", "value": "a"}], "system": "12"},
    ]
    found = read("in.jsonl", as_lines(rows), chat=True) + read("in.csv", "Prompt,System\na,12\n", chat=True)
    assert [row.prompt for row in found] == [{"messages": [system, user]}] * 6 and not found[0].metadata
    assert read("in.csv", "prompt,system\na,\n", chat=True)[0].prompt == {"messages": [user]}
    assert read("in.jsonl", as_lines(rows[:1]))[0].metadata == {"system": "12"}


def test_sharegpt_calls_and_tools(read, tokenizer):
    functions = [{"name": "add", "arguments": {"x": 1}}, {"name": "add", "arguments": '{"x": 2}'}]
    turns = [("human", "a"), ("function_call", json.dumps(functions)), ("observation", '["one", {"y": 2}]')]
    turns += [("function_call", json.dumps(functions[0])), ("observation", "[3]"), ("function_call", '{"name": "add"}')]
    conversation = [{"from": role, "value": text} for role, text in turns]
    rows = [
        {"conversations": conversation, "tools": json.dumps([tool("add")["function"]])},
        {"conversations": conversation[:1], "tools": ""},
        {"conversations": [{"from": "function_call", "value": "add(1)"}]},
    ]
    with_tools, without, bad = read("in.json", json.dumps(rows))
    _, calls, first, second, call, result = with_tools.prompt["messages"]
    assert (
        with_tools.prompt["tools"] == [tool("add")] and [each["function"] for each in calls["tool_calls"]] == functions
    )
    ids = [each["id"] for each in calls["tool_calls"] + call["tool_calls"]]
    answers = [(each["tool_call_id"], each["content"]) for each in (first, second, result)]
    assert answers == list(zip(ids, ["one", '{"y": 2}', "[3]"], strict=True)) and len(set(ids)) == 3
    asked, plain = (ChatTemplate(tokenizer).apply(row.prompt).text for row in (with_tools, without))
    assert '"x": 2' in asked and "add" not in plain and "function_call turn must" in bad.error


def test_a_message_may_have_a_field_called_from(read):
    prompt = {"messages": [{"role": "user", "content": "a", "from": "Ann"}]}
    assert read("in.jsonl", as_lines([prompt]))[0].prompt == prompt


def test_a_null_in_a_templates_cell_fails_its_row(read):
    rows = [{"text": None}, {"text": float("nan")}, {"other": 1}, {"text": ""}, {"text": 0}]
    found = read("in.jsonl", as_lines(rows), "<{text}>")
    assert all("'text'" in row.error for row in found[:3]) and prompts(found[3:]) == ["<>", "<0>"]


def test_only_a_templates_own_text_has_special_tokens(tokenizer, job):
    token, special = max(tokenizer.special_tokens.items())
    literal, start = LiteralEncoder(tokenizer), tokenizer.encode("")
    spelled = [each for character in special for each in tokenizer.encode(character, add_special_tokens=False)]
    for template, cells in [
        ("{a}", {"a": special}),
        ("{a}{b}", {"a": special[:2], "b": special[2:]}),
        (special[:2] + "{a}", {"a": special[2:]}),
    ]:
        filled = Columns(special + template + special).prompt_of(cells)
        assert literal.encode_prompt(*filled) == [*start, token, *spelled, token]
    assert job("--prompt-template", special + "{a}", content=as_lines([{"a": special}, {"a": "b"}])) == 0
    assert [row["prompt_tokens"] - len(start) for row in job.rows()] == [1 + len(spelled), 2]


def test_a_fields_name_cannot_forge_a_line_of_the_log(job, caplog):
    name = "guided_\nforged\x1b[2J"
    rows = [{"prompt": "a", name: 1}, {"prompt": "a", "max_token\n": 1}, {"prompt": "a", "guided_json": {"type": name}}]
    assert job(content=as_lines(rows)) == 3
    assert "\\nforged\\x1b" in caplog.text and all(message.isprintable() for message in caplog.messages)
    assert job("-i", name) == 2 and job.stderr[:-1].isprintable()


def test_a_cache_salt_parts_the_cache_and_is_not_written(job, read, tmp_path):
    assert read("in.csv", "prompt,cache_salt\na,123\n")[0].prompt == {"prompt": "a", "cache_salt": "123"}
    call = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a"}, "cache_salt": "secret"}
    rows = [{"prompt": "a" * 20, "cache_salt": salt} for salt in ("secret", "another secret", "secret")]
    assert job("--max-num-seqs=1", "--stats", tmp_path / "stats", content=as_lines([*rows, call])) == 3
    assert json.loads((tmp_path / "stats").read_text())["cached_prompt_tokens"] == 16
    assert "belongs in the body" in job.output.read_text() and "secret" not in job.output.read_text()


def test_a_batch_row_beyond_the_context_has_openais_code(job):
    assert job(content=as_lines([{"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a" * 600}}])) == 3
    assert job.rows()[0]["error"]["code"] == "context_length_exceeded"


def test_a_job_of_version_2_reads_its_rows_as_it_began(read):
    header = json.loads((ROOT / "tests/releases/2/job/out.jsonl.job").read_text().splitlines()[0])
    rules = Rules(**upgraded(header["job"] | {"prompt_template": "<{text}>"}, header["version"])["row rules"])
    (row,) = read("in.jsonl", '{"text": null, "n": 2, "maxTokens": 1, "cache_salt": "a"}', "<{text}>", rules=rules)
    assert (row.prompt, row.sampling, row.cell_spans) == ({"prompt": "<>"}, {"n": 2}, [])
    assert prompts(read("in.csv", 'id, text\n1, "a"\n', "<{text}>", rules=rules)) == ['< "a">']
    (row,) = read("in.csv", "text,guided_tour\na,\n", "<{text}>", rules=rules)
    assert row.digest == read("in.jsonl", '{"text": "a", "guided_tour": null}', "<{text}>", rules=rules)[0].digest


@pytest.mark.parametrize(
    ("start", "piece"), [(b"", b"x"), (b"prompt\n", b"x"), (b'prompt\n"\n', b'","' + b"x" * 60 + b"\n")]
)
def test_a_long_row_of_a_csv_is_refused_before_it_is_held(read, monkeypatch, start, piece):
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 2**17 + 9)
    content = gzip.compress(start + piece * (2**23 // len(piece)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over the limit"):
            read("in.csv.gz", content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_cell_of_very_many_lines_is_refused(read, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_DELIMITERS", 99)
    with pytest.raises(ValueError, match="line 2 is over the limit of 99"):
        read("in.csv", 'prompt\n"' + "a\n" * 100 + '"\n')


def test_parquet_is_unpacked_a_row_at_a_time(tmp_path):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 64, ["x" * 2**20])
    (tmp_path / "in.parquet").write_bytes(as_parquet({"prompt": cells}, store_schema=False, compression="zstd"))
    before = pyarrow.total_allocated_bytes()
    with closing(InputFile(str(tmp_path / "in.parquet"))) as file:
        held = [pyarrow.total_allocated_bytes() - before for _ in file.records(Columns())]
    assert len(held) == 64 and max(held) < 2**23


def test_parquet_that_would_unpack_too_far_is_refused(read, monkeypatch):
    monkeypatch.setattr(parquet_limits, "MAX_EXCESS_BYTES", 2**20)
    monkeypatch.setattr(parquet_limits, "MAX_ROW_BYTES", 2**20)
    cells = ["x" * 2**16] * 32
    with pytest.raises(ValueError, match="pages unpack to"):
        read(
            "in.parquet", as_parquet({"prompt": cells}, use_dictionary=False, data_page_size=2**30, compression="zstd")
        )
    with pytest.raises(ValueError, match="rows unpack to"):
        read("in.parquet", as_parquet({"prompt": ["a"], "list": [cells]}))
    for version in ("1.0", "2.0"):
        small_pages = {
            "use_dictionary": False,
            "data_page_size": 1,
            "write_batch_size": 1,
            "data_page_version": version,
        }
        assert prompts(read("in.parquet", as_parquet({"prompt": cells}, **small_pages))) == cells


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "Reviews\nID,Prompt,other\n007,a,\n,b,y\n9,c,z\n"),
        ("in.jsonl", '{"ID": "007", "prompt": "a", "id": 5}\n{"prompt": "b"}\n{"ID": "9", "prompt": "c", "id": 5}\n'),
    ],
)
def test_an_id_from_another_column(job, tmp_path, name, content):
    (source := tmp_path / name).write_text(content)
    assert job("-i", source, "--id-column", "ID") == 3
    first, failed, last = job.rows()
    assert (first["id"], last["id"]) == ("007", "9") and "no value for 'ID'" in failed["error"]
    assert last["metadata"] == ({"other": "z"} if name == "in.csv" else {"id": 5})
    assert job("-i", source, "--resume") == 2 and "id_column 'ID'" in job.stderr
    assert job("-i", source, "--overwrite", "--id-column", "key") == 2 and "no column 'key'; it has" in job.stderr


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_rows_under_a_schema_have_their_values(job, tmp_path, caplog, name):
    caplog.set_level("INFO")
    values = {"object": {"stars": 5}, "null": None, "text": "=1"}
    rows = [{"id": key, "prompt": "a", "guided_json": {"const": value}} for key, value in values.items()]
    rows += [
        rows[0] | {"id": "cut", "max_tokens": 3},
        {"id": "stopped", "prompt": "a", "guided_json": {"const": 123}, "stop": "3"},
    ]
    rows += [{"id": "regex", "prompt": "a", "guided_regex": "12"}, {"id": "scored", "prompt": "ab", "max_tokens": 0}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for flags in ([], ["--resume"]):  # Resuming reads the output back, and writes it again.
        assert job("-o", tmp_path / name, "--max-tokens=40", *flags) == 0
        with (tmp_path / name).open("rb") as file:
            written = list(read_rows(format_named_by(tmp_path / name), file))
        assert {row["id"]: row["parsed"] for row in written if "parsed" in row} == values
    assert re.search(r"7 rows done, 0 failed, 1 cut off by length.*% of them forced by a grammar", caplog.text)
