"""`python -m runtime.generate`: rows, files as people save them, and resuming."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
from multiprocessing import get_context
from unittest import mock

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from runtime import SamplingParams, generate
from runtime.api.jobs.input import records
from runtime.api.jobs.input.records import record_of
from runtime.api.jobs.output.writers import FileOutput
from runtime.api.jobs.results import error_row
from runtime.api.jobs.rows import parse_record
from tests.support import ROOT, edit_json, edit_weights, frontend_of, run_python, wait_until, write_tokenizer

ROWS = [
    {"id": "a", "prompt": "one\u2028two", "n": 2, "source": {"page": 3}},
    {"id": 7, "messages": [{"role": "user", "content": "héllo"}], "max_tokens": 3, "logprobs": 1},
    {"prompt_token_ids": [1, 2, 3], "temperature": 0},
]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def command(arguments):
    with mock.patch.object(sys, "argv", ["generate", *map(str, arguments)]):
        generate.main()


class Runner:
    """Runs the command in this process, which saves importing torch for each case."""

    def __init__(self, tiny, folder, capfd):
        self.input, self.output, self._capfd = folder / "in.jsonl", folder / "out.jsonl", capfd
        self.arguments = ["--model", tiny, "--seed", 5, "--max-tokens", 6, "-i", self.input, "-o", self.output]

    def __call__(self, *flags, content=None):
        if content is not None:
            self.input.write_bytes(content if isinstance(content, bytes) else content.encode())
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as caught:
            command([*self.arguments, *flags])
        signal.signal(signal.SIGTERM, handler)
        self.stdout, self.stderr = self._capfd.readouterr()
        return caught.value.code

    def rows(self):
        return sorted(
            (json.loads(line) for line in self.output.read_text().splitlines()),
            key=lambda row: (str(row.get("custom_id", row["id"])), row.get("index", -1)),
        )


@pytest.fixture
def job(tiny, tmp_path, capfd):
    return Runner(tiny, tmp_path, capfd)


def test_the_command_end_to_end(tiny, llm, tmp_path):
    flags = ["-m", "runtime.generate", "--model", tiny, "--max-tokens=6"]
    rows = [*ROWS, {"prompt": "x", "max_token": 1}]
    done = run_python(
        *flags, "-i", "-", "--stats", tmp_path / "stats", "--trace", tmp_path / "trace", input=as_lines(rows)
    )
    assert (
        done.returncode == 0 and "4 rows done, 0 failed" in done.stderr and "did you mean 'max_tokens'" in done.stderr
    )
    by_id = {row["id"]: row for row in map(json.loads, done.stdout.splitlines())}
    (greedy,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(temperature=0, max_tokens=6))[0].outputs
    assert by_id[2] == {
        "id": 2,
        "index": 0,
        "text": greedy.text,
        "token_ids": greedy.token_ids,
        "finish_reason": "length",
        "prompt_tokens": 3,
    }
    assert by_id["a"]["metadata"] == {"source": {"page": 3}} and len(by_id[7]["logprobs"][0]["top_logprobs"]) == 1
    assert json.loads((tmp_path / "stats").read_text()).keys() == llm.stats().keys()
    assert any(event["name"] == "forward" for event in json.loads((tmp_path / "trace").read_text()))


def test_prompt_prints_the_text(job, llm):
    job.arguments = job.arguments[:-4]
    assert job("--prompt", "hi", "--chat", "--temperature", 0) == 0
    assert (
        job.stdout
        == llm.chat([{"role": "user", "content": "hi"}], SamplingParams(temperature=0, max_tokens=6))[0].outputs[0].text
        + "\n"
    )


@pytest.mark.parametrize("module", ["generate", "train", "plan"])
def test_help_does_not_import_torch(module):
    done = run_python("-X", "importtime", "-m", f"runtime.{module}", "--help")
    assert done.returncode == 0 and "--model" in done.stdout and "torch" not in done.stderr


CLEAN = as_lines(ROWS)
SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "no final newline": CLEAN[:-1],
    "nulls": CLEAN.replace("}\n", ', "seed": null, "stop": null, "tools": null}\n'),
    "data frame numbers": CLEAN.replace('"id": 7', '"id": 7.0').replace('"n": 2', '"n": 2.0'),
    "content parts": CLEAN.replace('"héllo"', '[{"type": "text", "text": "h\\u00e9llo"}]'),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(job, name):
    assert job(content=CLEAN) == 0
    clean = job.rows()
    assert job("--overwrite", content=SAVED[name]) == 0 and job.rows() == clean and len(clean) == 4


def test_plain_text_input(job):
    assert job(content='{"prompt": "12"}\n{"prompt": " null "}\n') == 0
    expected, job.input = job.rows(), job.input.with_suffix(".txt")
    assert job("--overwrite", "-i", job.input, content="\ufeff12\r\n\r\n null ") == 0 and job.rows() == expected


def test_each_bad_row_gets_an_error_and_the_rest_finish(job, monkeypatch):
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 5000)
    bad = {
        b'{"prompt": "\xff"}': "not valid UTF-8",
        b'{"id": "a", "prompt": "x"}': "duplicate id 'a', first used on line 1",
        b'{"prompt": 5}': "prompt must be text",
        b'{"prompt": "x", "top_p": NaN}': "'top_p' holds NaN",
        b'{"prompt": ""}': "empty",
        b'{"prompt_token_ids": [9999]}': "token id must be between",
        b'{"prompt": "x"': "not valid JSON",
        b'{"prompt": "' + b"x" * 12000 + b'"}': "longer than the limit",
        b'{"prompt": "x", "n": 100000}': "n must be between",
        b'{"prompt": "x", "tools": [1]}': "tools[0] must be",
        b'{"prompt": "x", "messages": []}': "exactly one of",
        b"[" * 4000: "nests deeper than the limit",
    }
    assert job(content=b"\n".join([b'{"id": "a", "prompt": "x"}', *bad, b'{"prompt": "last"}'])) == 3
    errors = sorted((row["error"] for row in job.rows() if "error" in row), key=lambda text: int(text.split()[1][:-1]))
    for line, (cause, error) in enumerate(zip(bad.values(), errors, strict=True), 2):
        assert error.startswith(f"line {line}: ") and cause in error
    before = job.rows()
    assert len(before) == len(bad) + 2
    assert job("--resume") == 3 and job.rows() == before
    assert (
        job("--resume", "--retry-errors", content=job.input.read_bytes().replace(b'"prompt": 5', b'"prompt": "5"')) == 3
    )
    assert len(job.rows()) == len(before) and sum("error" in row for row in job.rows()) == len(bad) - 1


@pytest.mark.parametrize(
    "content",
    [
        b"id,prompt\n1,hi\n",
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=1).encode(),
        CLEAN.encode("utf-16"),
        b"\x89PNG\x15\x00\xff",
    ],
)
def test_another_kind_of_file_is_one_message_before_the_model_loads(job, content):
    assert job("--model", "/no/such/model", content=content) == 2
    assert job.stderr.startswith("error: the input is not") and job.stderr.count("\n") == 1 and not job.output.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "/no/such/model"], "not a folder"),
        (["--top-p", "2"], "top_p"),
        (["--bogus"], "unrecognized"),
        (["--shard", "2/2"], "I/N"),
        (["-i", "/no/such/file"], "cannot read"),
        (["-o", "/no/such/folder/out"], "cannot write"),
        (["--retry-errors"], "needs --resume"),
    ],
)
def test_unusable_arguments_are_one_line(job, flags, cause):
    assert job(*flags, content=CLEAN) == 2
    assert cause in job.stderr and job.stderr.count("\n") == 1 and list(job.input.parent.iterdir()) == [job.input]


def test_nothing_is_overwritten_unasked(job):
    job.input.write_text(CLEAN)
    job.output.symlink_to(job.input)
    assert job("--overwrite") == 2 and "same file" in job.stderr and job.input.read_text() == CLEAN
    job.output.unlink()
    assert job("--resume") == 0
    before = job.output.read_bytes()
    assert job() == 2 and "--resume" in job.stderr
    assert job("--overwrite", "--model", "/no/such/model") == 2
    other = FileOutput(job.output, resume=True, overwrite=False)
    assert job("--overwrite") == 2 and "another job" in job.stderr
    other.close()
    assert job.output.read_bytes() == before


def test_resuming_from_any_byte_gives_the_unbroken_job(job, tiny_draft):
    assert job(content=CLEAN) == 0
    whole, expected = job.output.read_bytes(), job.rows()
    for size in [*range(1, len(whole), 211), *(index + 1 for index, byte in enumerate(whole) if byte == ord("\n"))]:
        job.output.write_bytes(whole[:size])
        assert job("--resume", "--max-num-seqs", 1, "--draft-model", tiny_draft, "--num-speculative-tokens", 2) == 0
        assert job.rows() == expected


@pytest.mark.parametrize("name", ["quantization", "kv_cache_dtype"])
def test_a_job_keeps_its_quantisation(job, name):
    flag, record = f"--{name.replace('_', '-')}=int8", job.output.with_name("out.jsonl.job")
    assert job(flag, content=CLEAN) == 0 and job("--resume", flag) == 0
    assert job("--resume") == 2 and f"started with {name} 'int8'" in job.stderr
    assert job("--overwrite") == 0
    older, removed = re.subn(rf'"{name}": ?[^,]+,', "", record.read_text())
    record.write_text(older)
    assert removed == 1 and job("--resume", flag) == 2 and job("--resume") == 0


def test_resuming_another_job_is_refused(job, tiny_draft):
    assert job(content=CLEAN) == 0
    before = job.output.read_bytes()
    for flags, content, cause in (
        (["--model", tiny_draft], CLEAN, "model weights"),
        (["--temperature", 0.5], CLEAN, "temperature 1.0, not 0.5"),
        (["--shard", "0/2"], CLEAN, "shard"),
        ([], CLEAN.replace("one", "won"), "id 'a', on line 1, has changed"),
        ([], as_lines(ROWS[:2]), "id '2' has changed or left"),
    ):
        assert job("--resume", *flags, content=content) == 2 and cause in job.stderr
    assert job("--resume", content=SAVED["CRLF"]) == 0 and job.output.read_bytes() == before
    job.output.with_name("out.jsonl.job").write_text('{"format": "outrider-job", "version": 99}\n')
    assert job("--resume") == 2 and "format version 99" in job.stderr


@pytest.mark.parametrize("change", ["context", "embedding", "one weight", "rope", "template", "vocabulary"])
def test_resuming_with_another_model_is_refused(job, tiny, tmp_path, change):
    assert job(content=CLEAN) == 0
    model, before = shutil.copytree(tiny, tmp_path / "model"), job.output.read_bytes()
    edit_weights(model, lambda tensors: {name.removeprefix("model."): x.double() for name, x in tensors.items()})
    assert job("--resume", "--model", model) == 0
    if change in ("embedding", "one weight"):
        name = "embed_tokens.weight" if change == "embedding" else "layers.1.mlp.up_proj.weight"
        edit_weights(model, lambda tensors: [tensors[name][77, 5].add_(0.001), tensors][1])
    elif change == "rope":
        edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    elif change == "vocabulary":
        write_tokenizer(model, reverse=True)
    elif change == "template":
        (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert job("--resume", "--model", model, *["--max-model-len=100"] * (change == "context")) == 2
    assert "it was started with" in job.stderr and job.output.read_bytes() == before


@pytest.mark.parametrize("header", [{"job": []}, {"job": {}}, {}])
def test_a_bad_field_of_a_job_file(job, header):
    assert job(content=CLEAN) == 0
    job.output.with_name("out.jsonl.job").write_text(as_lines([{"format": "outrider-job", "version": 1} | header]))
    assert job("--resume") == 2 and job.stderr.count("\n") == 1
    assert f"out.jsonl.job is not valid: {'model weights' if header.get('job') == {} else 'job'}" in job.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_schema_constrains_the_rows_that_have_no_constraint(job, tmp_path, encoding):
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["é", 7]}\r\n', encoding)
    own = [{}, {"guided_choice": ["a"]}, {"structured_outputs": {"regex": "b"}}, {"guided_regex": "("}]
    body = {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}}
    rows = [*({"prompt": "a"} | each for each in own), {"custom_id": "z", "url": "/v1/completions", "body": body}]
    assert job("--json-schema", schema, content=as_lines(rows)) == 3
    by_default, chosen, matched, failed, batch = job.rows()
    assert by_default["text"] in ('"é"', "7") and (chosen["text"], matched["text"]) == ("a", "b")
    assert "cannot be enforced" in failed["error"] and batch["response"]["body"]["choices"][0]["text"] == "1"
    schema.write_text('{"enum": [8]}')
    assert job("--json-schema", schema, "--resume") == 2 and "structured_outputs" in job.stderr


@pytest.mark.parametrize(
    ("content", "cause"), [(b"{", "not valid JSON"), (b"[]", "an object"), (b'{"type": "thing"}', "cannot be enforced")]
)
def test_a_bad_schema_is_refused_before_the_job_begins(job, tmp_path, content, cause):
    (tmp_path / "schema.json").write_bytes(content)
    assert job("--json-schema", tmp_path / "schema.json", content=CLEAN) == 2
    assert cause in job.stderr and not job.output.exists()


def test_a_batch_file_can_score(job, llm):
    body = {"prompt": "abc", "echo": True, "logprobs": 0, "max_tokens": 0}
    assert job(content=as_lines([{"custom_id": "a", "url": "/v1/completions", "body": body}])) == 0
    (choice,) = job.rows()[0]["response"]["body"]["choices"]
    (expected,) = llm.generate("abc", SamplingParams(max_tokens=0, prompt_logprobs=0))
    scores = [entry.logprob for row in expected.prompt_logprobs[1:] for entry in row.values()]
    assert choice["text"] == "abc" and choice["logprobs"]["token_logprobs"][1:] == pytest.approx(scores, abs=2e-4)


def test_a_setting_is_honoured_or_an_error(job, caplog):
    refused = [{"guided_colour": "red"}, {"structural_tag": "a"}, {"bad_words_ids": [[5]]}, {"best_of": 3}]
    refused.append({"max_tokens": 3, "max_completion_tokens": 2})
    honoured = [{"max_completion_tokens": 2}, {"max_new_tokens": 2.0, "logit_bias": {}, "guided_json": None}]
    rows = [{"prompt": "a", "ignore_eos": True, "page": 7} | each for each in refused + honoured]
    assert job(content=as_lines(rows)) == 3
    assert all(row["metadata"] == {"page": 7} for row in job.rows())
    for row, asked in zip(job.rows(), refused, strict=False):
        assert next(iter(asked)) in row["error"] and row["error"] in caplog.text
    assert [len(row["token_ids"]) for row in job.rows()[len(refused) :]] == [2, 2]


def test_a_column_that_may_be_a_setting_gets_a_warning(job, caplog):
    assert job(content=as_lines([{"prompt": "a", "regex": "b+"}])) == 0
    assert (
        job.rows()[0]["metadata"] == {"regex": "b+"} and "'regex' is kept as metadata, and has no effect" in caplog.text
    )


def test_a_job_that_fails_throughout_says_why_once(job, caplog):
    assert job(content="".join(f'{{"prompt": "x", "page": "{index}", "top_p": NaN}}\n' for index in range(200))) == 3
    assert caplog.text.count("'top_p' holds NaN") == 1 and job.rows()[0]["metadata"] == {"page": "0"}


def test_deep_nesting_fails_its_own_row(job):
    depths = [199, 200, *range(900, 1000), 50_000]
    content = "".join(f'{{"prompt": "a", "deep": {"[" * depth}{"]" * depth}}}\n' for depth in depths)
    assert job(content=content) == job("--resume") == 3
    assert sorted("limit of 200" in row.get("error", "") for row in job.rows()) == [False] + [True] * (len(depths) - 1)


def test_an_openai_chat_row_runs_to_the_context(job):
    del job.arguments[4:6]  # --max-tokens
    chat = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}
    rows = [
        {"custom_id": "azure", "url": "/chat/completions", "body": chat},
        {"custom_id": "completion", "url": "/completions", "body": {"prompt": "a", "ignore_eos": True}},
        {"id": "plain", **chat},
    ]
    assert job(content=as_lines(rows)) == 0
    azure, completion, plain = job.rows()
    assert azure["response"]["body"]["usage"]["total_tokens"] == 512
    assert completion["response"]["body"]["usage"]["completion_tokens"] == len(plain["token_ids"]) == 256
    assert job("--resume", "--max-tokens=256") == 2 and job("--overwrite", "--max-tokens=5") == 0
    assert job.rows()[0]["response"]["body"]["usage"]["completion_tokens"] == 5


def test_shards_together_are_the_whole_job(job):
    assert job(content=as_lines([{"prompt": "same"}] * 7)) == 0
    whole, parts = job.rows(), []
    for index in range(3):
        assert job("--overwrite", "--shard", f"{index}/3") == 0
        parts += job.rows()
    assert sorted(parts, key=lambda row: row["id"]) == whole and len({row["text"] for row in whole}) == 7


def test_the_openai_batch_format(job):

    bodies = {
        "/v1/chat/completions": {
            "model": "m",
            "messages": [{"role": "user", "content": "hi"}],
            "n": 2,
            "logprobs": True,
            "top_logprobs": 2,
        },
        "/v1/completions": {"prompt": "hi", "max_tokens": 2, "ignore_eos": True},
        "/v1/embeddings": {"input": "hi"},
    }
    assert (
        job(
            content=as_lines(
                {"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()
            )
        )
        == 3
    )
    chat, plain, failed = rows = job.rows()
    assert [
        len(choice.logprobs.content[0].top_logprobs)
        for choice in ChatCompletion.model_validate(chat["response"]["body"]).choices
    ] == [2, 2]
    assert Completion.model_validate(plain["response"]["body"]).usage.total_tokens == 5
    assert failed["response"] is None and failed["error"]["message"].startswith("line 3: url must be")
    assert job("--resume") == 3 and job.rows() == rows


def test_a_batch_row_for_the_responses_api_gets_the_chats_answer(job):
    bodies = {
        "/v1/responses": {"input": "hi", "temperature": 0},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}], "temperature": 0},
        "/responses": {"input": "hi", "previous_response_id": "resp_1"},
    }
    content = as_lines({"custom_id": url, "url": url, "body": body} for url, body in bodies.items())
    assert job("--n=2", content=content) == 3
    by_url = {row["custom_id"]: row for row in job.rows()}
    response, chat, failed = map(by_url.get, bodies)
    expected = chat["response"]["body"]["choices"][0]["message"]["content"]
    assert expected and Response.model_validate(response["response"]["body"]).output_text == expected
    assert "previous_response_id is not supported" in failed["error"]["message"]


@pytest.mark.parametrize("seed", range(5))
def test_any_line_gives_a_request_or_an_error_row(llm, seed):
    draw, outcomes = random.Random(seed), set()
    names = [
        *SamplingParams.__dataclass_fields__,
        "id",
        "prompt",
        "messages",
        "prompt_token_ids",
        "chat_template_kwargs",
        "custom_id",
        "url",
        "body",
        "role",
        "content",
        "method",
    ]
    atoms = [
        None,
        True,
        0,
        1,
        -1,
        2.5,
        10**30,
        1e308,
        float("nan"),
        "",
        "a",
        "\ud800",
        "user",
        "/v1/completions",
        "/v1/chat/completions",
    ]

    def value(depth):
        kind = draw.random() if depth else 1
        if kind < 0.4:
            items = [value(depth - 1) for _ in range(draw.randint(0, 3))]
            return items if kind < 0.2 else {draw.choice(names): item for item in items}
        return draw.choice(atoms)

    templates = [*ROWS, {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a"}}]
    for _ in range(1500):
        text = json.dumps(draw.choice(templates) | {draw.choice(names): value(3)})
        if draw.random() < 0.2:
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(["", "\udcff", '"', "{", "\0"]) + text[at + 1 :]
        row = parse_record(
            record_of(0, 1, text), chat=draw.random() < 0.5, template_kwargs=draw.choice([None, {"mood": 1}])
        )
        try:
            if not row.error:
                frontend_of(llm).intake.prepare(row.prompt, SamplingParams(**row.sampling))
        except ValueError as error:
            row.fail(error)
        json.dumps(error_row(row, row.error), ensure_ascii=False, allow_nan=False).encode()
        outcomes.add(bool(row.error))
    assert outcomes == {True, False}


LONG = as_lines({"prompt": f"row {index}", "n": 1 + index % 3} for index in range(400))


def command_with_file_limit(arguments, size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    command(arguments)


def test_killed_at_twenty_random_moments(job):
    assert job(content=LONG) == 0
    expected, total, draw = job.rows(), job.output.stat().st_size, random.Random(0)
    job.output.unlink()
    context = get_context("forkserver")  # imports once, and forks a clean process for each attempt
    context.set_forkserver_preload(
        [
            "tests.test_jobs",
            "runtime.api.jobs.command",
            "transformers.models.llama",
            "transformers.models.auto.tokenization_auto",
        ]
    )
    arguments = [*job.arguments, "--resume", "--max-num-seqs=2"]
    for size in sorted(draw.sample(range(total * 9 // 10), 20)):
        process = context.Process(target=command, args=(arguments,))
        process.start()
        size = max(size, job.output.stat().st_size if job.output.exists() else 0)
        wait_until(lambda size=size: job.output.exists() and job.output.stat().st_size > size)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    process = context.Process(
        target=command_with_file_limit, args=(arguments, job.output.stat().st_size + 500)
    )  # as a full disk
    process.start()
    process.join()
    assert process.exitcode == 1 and len(job.rows()) < len(expected)
    assert job("--resume") == 0 and job.rows() == expected


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_what_is_finished_and_says_how_to_go_on(job, number, status):
    job.input.write_text(LONG * 20)
    arguments = [sys.executable, "-m", "runtime.generate", *map(str, job.arguments), "--max-num-seqs=2"]
    # A shell starts background jobs with SIGINT ignored.
    with subprocess.Popen(
        arguments,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: job.output.exists() and job.output.stat().st_size)
        os.kill(process.pid, number)
        stderr = process.stderr.read()
    assert (
        process.returncode == status
        and "--resume" in stderr.splitlines()[-1]
        and "Traceback" not in stderr
        and job.rows()
    )
