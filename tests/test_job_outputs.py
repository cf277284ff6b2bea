"""A job's output in every format, its lock, its error rows, and what a kill leaves."""

import csv
import gzip
import json
import logging
import os
import shutil
import stat
import sys
import threading

import pyarrow.parquet
import pytest

from runtime.api.flags import Terminated
from runtime.api.frontend import Frontend
from runtime.api.jobs.output.formats import read_rows, write_rows
from runtime.api.jobs.output.writers import FileOutput
from runtime.api.jobs.resuming.progress import Progress
from tests.support import ROOT, edit_json, edit_weights
from tests.test_jobs import Runner, as_lines

ROWS = [
    {"id": "007", "prompt": "one", "n": 2, "source": {"page": 3}},
    {"id": "empty", "prompt": ""},
    {"id": 7, "prompt": "two", "logprobs": 1},
    {"id": "=1+1", "prompt": "three", "source": "elsewhere"},
]


@pytest.fixture
def job(tiny, tmp_path, capfd):
    runner = Runner(tiny, tmp_path, capfd)
    runner.arguments.append("--max-num-seqs=1")
    return runner


@pytest.fixture
def before_writing(monkeypatch):
    """Arranges for something to happen once, when a number of requests have been written."""

    def arrange(written, action):
        write, calls = FileOutput.write, iter(range(written + 1))

        def patched(self, rows):
            if next(calls, None) == written:
                action()
            write(self, rows)

        monkeypatch.setattr(FileOutput, "write", patched)

    return arrange


def terminate(*_):
    raise Terminated


def files_in(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir() if path.name != "in.jsonl"}


def as_others_read(path):
    """Each row's id, tokens and metadata, by the usual library for the file's name."""
    kind = path.name.split(".")[1]
    if kind == "parquet":
        rows = pyarrow.parquet.read_table(path).to_pylist()
    else:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
            if kind in ("csv", "tsv"):
                rows = list(csv.DictReader(file, delimiter="," if kind == "csv" else "\t"))
            else:
                rows = json.load(file) if kind == "json" else list(map(json.loads, file))

    def value(cell):
        return json.loads(cell or "null") if isinstance(cell, str) else cell

    return [(str(row["id"]).lstrip("'"), value(row.get("token_ids")), value(row.get("metadata"))) for row in rows]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl.gz", "out.json", "out.tsv.gz"])
def test_an_output_is_what_its_name_says_and_resumes(job, tmp_path, before_writing, name):
    assert job("--ordered", content=as_lines(ROWS)) == 3
    expected, path = as_others_read(job.output), tmp_path / name
    flags = "-o", path, "--ordered"

    before_writing(2, terminate)
    assert job(*flags, content=as_lines(ROWS[:3])) == 143 and f"{name}.journal" in job.stderr and not path.exists()
    assert job(*flags) == 2 and "--resume" in job.stderr
    with open(f"{path}.journal", "a") as journal:
        journal.write('{"id": 7, "ind')
    assert job(*flags, "--resume") == 3 and as_others_read(path) == expected[:-1]

    assert job(*flags, "--resume", content=as_lines(ROWS)) == 3 and as_others_read(path) == expected
    resumed = path.read_bytes()
    assert job(*flags, "--overwrite") == 3 and path.read_bytes() == resumed
    assert files_in(tmp_path).keys() == {"out.jsonl", "out.jsonl.job", name, f"{name}.job"}
    path.write_bytes(resumed[:-9])
    assert job(*flags, "--resume") == 2 and "not as a job wrote it" in job.stderr


def converted(tmp_path, format, rows):
    (tmp_path / "journal").write_text(as_lines(rows))
    with open(tmp_path / "journal", "rb") as journal, open(tmp_path / "converted", "wb") as file:
        write_rows(format, journal, file)
    return tmp_path / "converted"


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", "\rx", " =A1", "\n- a list", "'=A1", "\uff1d1"]
PLAIN = ["-5", "-0.5", "'tis", "a=b", 'a,"b"\r\nc\0', "null", "\u2028"]


@pytest.mark.parametrize("format", ["csv", "tsv", "parquet", "json", "jsonl.gz"])
def test_every_kind_of_row_reads_back(tmp_path, format):
    rows = [{"id": text, "index": 0, "text": text, "metadata": {text: [1.0, None]}} for text in FORMULAS + PLAIN]
    rows.append({"id": "", "index": 1, "token_ids": [], "tool_calls": [{"id": "a"}], "emulated": True})
    rows.append({"id": "batch_req_1", "custom_id": "", "response": {"status_code": 200}})
    rows.append({"id": "batch_req_2", "custom_id": "b", "response": None, "error": "line 2: no"})
    for each in (rows, []):
        with converted(tmp_path, format, each).open("rb") as file:
            assert list(read_rows(format, file)) == each


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    rows = [{"id": text, "text": text} for text in FORMULAS + PLAIN]
    with converted(tmp_path, "csv", rows).open(newline="") as file:
        cells = [(row["id"], row["text"]) for row in csv.DictReader(file)]
    assert cells == [(text, text) for text in ["'" + formula for formula in FORMULAS] + PLAIN]


@pytest.mark.parametrize(("ids", "stored"), [([1, 2], [1, 2]), ([1, "a", 2.5], ["1", "a", "2.5"]), ([2**63], None)])
def test_parquet_keeps_integer_ids(tmp_path, ids, stored):
    table = pyarrow.parquet.read_table(converted(tmp_path, "parquet", [{"id": each} for each in ids]))
    assert table["id"].to_pylist() == (stored or [str(2**63)])


def test_a_format_that_cannot_be_written_is_refused_at_once(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name, cause in {"out.xlsx": "cannot write .xlsx", "out.jsonl.zst": ".zst", "out.parquet": "[parquet]"}.items():
        assert job("--model", "/no/such/model", "-o", tmp_path / name, content=as_lines(ROWS)) == 2
        assert cause in job.stderr and not files_in(tmp_path)


def test_a_pipe_has_the_format_of_its_name(job, tmp_path):
    os.mkfifo(pipe := tmp_path / "out.json")
    received = []
    reader = threading.Thread(target=lambda: received.extend(json.loads(pipe.read_bytes())), daemon=True)
    reader.start()
    assert job("-o", pipe, "--ordered", content=as_lines(ROWS)) == 3
    reader.join(10)
    assert [row["id"] for row in received] == ["007", "007", "empty", 7, "=1+1"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_second_job_is_refused_under_any_name_of_the_output(job, tmp_path, link):
    first = FileOutput(job.output, resume=False, overwrite=False)
    first.begin({})
    first.write([{"id": "first"}])
    link(job.output, tmp_path / "other.jsonl")
    assert job("-o", tmp_path / "other.jsonl", "--overwrite", content=as_lines(ROWS)) == 2
    first.close()
    assert "another job is writing" in job.stderr and job.rows() == [{"id": "first"}]


def test_a_job_resumes_through_a_symbolic_link(job, tmp_path):
    """A release kept the job file beside the link."""
    (link := tmp_path / "latest.jsonl").symlink_to(job.output)
    assert job("-o", link, "--ordered", content=as_lines(ROWS[:1])) == 0 and link.is_symlink()
    assert job("--resume", content=as_lines(ROWS[:3])) == 3
    os.rename(f"{job.output}.job", f"{link}.job")
    assert job("-o", link, "--resume", content=as_lines(ROWS)) == 3 and len(job.rows()) == 5
    assert files_in(tmp_path).keys() == {"latest.jsonl", "out.jsonl", "out.jsonl.job"}


def test_an_input_that_is_rewritten_stops_the_job(job, before_writing):
    content = as_lines({"prompt": "x" * 200, "max_tokens": 1} for _ in range(100))
    before_writing(1, lambda: job.input.write_text(""))
    assert job(content=content) == 2 and "the input changed while it was being read" in job.stderr
    assert job("--resume", content=content) == 0 and len(job.rows()) == 100


def test_an_output_that_is_removed_fails_the_job(job, before_writing):
    before_writing(1, job.output.unlink)
    assert job(content=as_lines(ROWS)) == 1 and "was removed or replaced" in job.stderr


def test_error_rows_are_known_by_id(job):
    good, new = {"id": "good", "prompt": "a"}, {"id": "new", "prompt": "b"}
    bad = [{"id": "x", "prompt": ""}, {"id": "y", "prompt": 5}]

    def run(rows, *flags):
        """A null is a line with no id of its own, so its id is its number."""
        status = job("--resume", "--ordered", *flags, content=as_lines(rows))
        written = map(json.loads, job.output.read_text().splitlines())
        return status, " ".join(str(row["id"]) + "!" * ("error" in row) for row in written)

    assert run([*bad, good, None, good]) == (3, "x! y! good 3! good!")
    assert run([new, *bad, good, None, good]) == (3, "new x! y! good 4! good!")
    mended = [new, {"id": "x", "prompt": "c"}, good]
    assert run(mended) == (3, "new x! good")
    assert run(mended, "--retry-errors") == (0, "new x good")


def test_a_new_row_does_not_inherit_the_error_of_the_row_that_had_its_number(job):
    good, bad = {"prompt": "a"}, {"prompt": ""}
    assert job(content=as_lines([good, bad, bad])) == 3
    assert job("--resume", content=as_lines([good, good, bad, bad])) == 3
    assert [row.get("error", "")[:6] for row in job.rows()] == ["", "", "line 3", "line 4"]


def test_the_error_of_a_duplicate_does_not_stand_for_the_first_row(job, before_writing):
    before_writing(1, terminate)
    assert job(content=as_lines([{"id": "a", "prompt": "x"}] * 2)) == 143 and "duplicate" in job.rows()[0]["error"]
    assert job("--resume") == 3 and ["error" in row for row in job.rows()] == [True, False]


@pytest.mark.parametrize("mended", [[{"prompt": "a", "guided_regex": "bc"}], []])
def test_a_row_that_failed_while_it_ran_can_be_mended_or_removed(job, mended):
    assert job(content=as_lines([{"prompt": "a", "guided_regex": "bc", "allowed_token_ids": [1]}])) == 3
    assert len(job.output.with_name("out.jsonl.job").read_text().splitlines()) == 3  # It started, and then failed.
    assert job("--resume", "--retry-errors", content=as_lines([*mended, {"id": "b", "prompt": "b"}])) == 0
    assert job("--resume") == 0 and len(job.rows()) == len(mended) + 1


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_private_output_has_no_copy_that_others_can_read(job, tmp_path, monkeypatch, name):
    (path := tmp_path / name).touch(0o600)
    seen = {}
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "in_input_order", lambda *_: terminate(seen.update(files_in(tmp_path))))
        assert job("-o", path, "--overwrite", "--ordered", content=as_lines(ROWS)) == 143
    assert set(seen.values()) == {0o600} and seen.keys() - files_in(tmp_path).keys() == {f"{name}.partial"}
    assert job("-o", path, "--resume") == 3 and files_in(tmp_path) == {name: 0o600, f"{name}.job": 0o600}


def test_long_rows_run_a_few_at_a_time(job, monkeypatch):
    monkeypatch.setattr("runtime.api.jobs.job.MAX_RUNNING_BYTES", 2500)
    step, running = Frontend.step, []
    monkeypatch.setattr(Frontend, "step", lambda self: [running.append(self.live_samples), step(self)][1])
    assert job("--max-num-seqs=8", content=as_lines([{"prompt": "a", "page": "x" * 1000}] * 9)) == 0
    assert max(running) == 3


def test_no_log_line_cuts_into_a_streamed_answer(job, monkeypatch):
    job.arguments = [*job.arguments[:6], "--prompt=hi", "--structured-outputs", '{"choice": ["abcd"]}']
    step, terminal = Frontend.step, logging.StreamHandler(sys.stdout)
    monkeypatch.setattr(Frontend, "step", lambda self: [logging.getLogger("runtime.x").warning("busy"), step(self)][1])
    monkeypatch.setattr(logging.getLogger(), "handlers", [terminal])
    assert job() == 0 and "\nabcd\nbusy\n" in job.stdout


@pytest.mark.parametrize("change", ["sampling defaults", "an unread tensor", "an adapter beside the model"])
def test_a_released_job_reads_its_checkpoint_as_it_began(job, tmp_path, monkeypatch, change):
    """The release overlooked these parts of a checkpoint, so its job could have begun with them in place."""
    release = ROOT / "tests/releases/2"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "job", "job")
    model = shutil.copytree(ROOT / "tests/releases/1/model", tmp_path / "model")
    if change == "sampling defaults":
        edit_json(model / "generation_config.json", presence_penalty=2.0, suppress_tokens=list(range(200)))
    elif change == "an unread tensor":
        edit_weights(model, lambda tensors: tensors | {"model.layers.0.probe.weight": tensors["model.norm.weight"] + 1})
    else:
        (model / "adapter_config.json").write_text("{}")
    job.arguments = json.loads((release / "commands.json").read_text())["jobs"]["out.jsonl.gz"]
    assert job("--resume") == 0
    assert (tmp_path / "job/out.jsonl.gz").read_bytes() == (release / "job/out.jsonl.gz.whole").read_bytes()
    assert job("--resume", "--kv-cache-dtype=int8") == 2 and "kv_cache_dtype" in job.stderr


def test_a_limit_of_the_job_lowers_the_checkpoints_min_tokens(job, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_json(model / "generation_config.json", min_new_tokens=50)
    assert job("--model", model, content=as_lines([{"prompt": "a"}, {"prompt": "a", "max_tokens": 2}])) == 0
    assert [len(row["token_ids"]) for row in job.rows()] == [6, 2]
