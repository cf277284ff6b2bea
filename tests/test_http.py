import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime import SamplingParams
from tests.support import BOS, ROOT, run_python, wait_until

pytestmark = pytest.mark.xdist_group("http")

KEY = "secret"
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"model": "tiny", "prompt": "a", "max_tokens": 500, "extra_body": {"ignore_eos": True}}


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    client: openai.OpenAI

    def fetch(self, path, body=None, key=KEY):
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        request = urllib.request.Request(self.address + path, data, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        (value,) = [each.value for family in families for each in family.samples if each.name == f"outrider_{name}"]
        return value


@contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "runtime.serve", "--model", model, "--served-model-name=tiny", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            log = ""
            while not (ready := re.search(r"serving tiny at (http://127\.0\.0\.1:\d+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{ready[1]}/v1", api_key=KEY, max_retries=0, http_client=direct) as client:
                yield Server(process, ready[1], client)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, f"--api-key={KEY}", "--max-body-bytes=10000", "--max-queued-seqs=64") as running:
        yield running


def test_completions(server, llm):
    prompts, sampling = ["Once", "upon a"], {"n": 2, "seed": 3, "max_tokens": 30, "stop": ["e", "7"], "logprobs": 2}
    results = llm.generate(prompts, SamplingParams(**sampling))
    expected = [output for result in results for output in result.outputs]
    whole = server.client.completions.create(model="tiny", prompt=prompts, **sampling)
    *chunks, counted = server.client.completions.create(
        model="tiny", prompt=prompts, stream=True, stream_options={"include_usage": True}, **sampling
    )
    assert len(whole.choices) == 4
    for index, output in enumerate(expected):
        logprobs = [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs, strict=True)]
        for choices in (whole.choices, [chunk.choices[0] for chunk in chunks]):
            parts = [choice for choice in choices if choice.index == index]
            assert "".join(part.text for part in parts) == output.text
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [output.finish_reason]
            scores = [score for part in parts for score in part.logprobs.token_logprobs]
            assert scores == pytest.approx(logprobs, abs=2e-4)
    for usage in (whole.usage, counted.usage):
        assert usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
        assert usage.completion_tokens == sum(len(output.token_ids) for output in expected)


def test_chat(server, llm):
    expected = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]
    call = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_completion_tokens": 12}
    (choice,) = server.client.chat.completions.create(**call, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * len(expected.token_ids)
    deltas = [chunk.choices[0].delta for chunk in server.client.chat.completions.create(**call, stream=True)]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta.content for delta in deltas) == expected.text


def test_a_chat_with_no_limit_runs_to_the_context(server):
    call = {"model": "tiny", "messages": HELLO, "extra_body": {"ignore_eos": True}}
    assert server.client.chat.completions.create(**call).usage.total_tokens == 512


def test_a_chat_with_no_limit_is_cut_at_the_limit_on_logprobs(tiny):
    call = {"model": "tiny", "messages": HELLO, "logprobs": True, "extra_body": {"ignore_eos": True}}
    with serving(tiny, "--max-call-logprobs=900") as server:
        assert server.client.chat.completions.create(**call, top_logprobs=2).usage.completion_tokens == 300
        with pytest.raises(openai.BadRequestError, match="the limit is 900"):
            server.client.chat.completions.create(**call, top_logprobs=3)


def test_the_clients_own_stream_adds_up(server):
    call = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 1, "max_tokens": 9, "logprobs": True}
    with server.client.chat.completions.stream(**call) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    for ours, whole in zip(streamed, server.client.chat.completions.create(**call).choices, strict=True):
        assert [entry.bytes for entry in ours.logprobs.content] == [entry.bytes for entry in whole.logprobs.content]
        assert ours.message.content == whole.message.content


def test_replies_have_the_fields_that_the_specification_requires(server):
    body = {"messages": HELLO, "max_tokens": 2, "logprobs": True}
    (choice,) = json.loads(server.fetch("/v1/chat/completions", body)[1])["choices"]
    assert choice["message"].keys() == {"role", "content", "refusal"}
    assert choice["logprobs"].keys() == {"content", "refusal"}


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_echo_scores_the_prompt(server, llm, new_tokens):
    (expected,) = llm.generate("Où?", SamplingParams(temperature=0, max_tokens=new_tokens, prompt_logprobs=1))
    prompt, output = expected.prompt_token_ids, expected.outputs[0]
    scores = [row and row[token].logprob for token, row in zip(prompt, expected.prompt_logprobs, strict=True)]
    call = {"model": "tiny", "prompt": "Où?", "echo": True, "logprobs": 1, "temperature": 0, "max_tokens": new_tokens}
    whole = server.client.completions.create(**call)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (new_tokens, "length")
    for parts in (whole.choices, [chunk.choices[0] for chunk in server.client.completions.create(**call, stream=True)]):
        assert "".join(part.text for part in parts) == "Où?" + output.text
        got = [score for part in parts for score in part.logprobs.token_logprobs]
        assert len(got) == len(prompt) + new_tokens and got[0] is None
        assert got[1 : len(prompt)] == pytest.approx(scores[1:], abs=2e-4)
        assert parts[0].logprobs.tokens[:5] == ["<s>", "O", "bytes:\\xc3", "bytes:\\xb9", "?"]
        assert parts[0].logprobs.text_offset[:5] == [0, 0, 1, 1, 2]


def test_prompt_logprobs_in_vllms_form(server, llm):
    (expected,) = llm.chat(HELLO, SamplingParams(max_tokens=0, prompt_logprobs=2))
    reply = server.client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=0, extra_body={"prompt_logprobs": 2}
    )
    assert reply.prompt_logprobs[0] is None
    for ours, theirs in zip(reply.prompt_logprobs[1:], expected.prompt_logprobs[1:], strict=True):
        assert {int(token): entry["rank"] for token, entry in ours.items()} == {
            token: entry.rank for token, entry in theirs.items()
        }


def test_token_ids_are_returned_under_vllms_names(server, llm):
    call = {"model": "tiny", "n": 2, "seed": 1, "max_tokens": 9, "extra_body": {"return_token_ids": True}}
    params = SamplingParams(n=2, seed=1, max_tokens=9)

    def tokens_of(replies):
        choices = [choice for reply in replies for choice in reply.choices]
        return [[t for each in choices if each.index == i for t in getattr(each, "token_ids", [])] for i in range(2)]

    (expected,) = llm.chat(HELLO, params)
    chat = partial(server.client.chat.completions.create, **call, messages=HELLO)
    for replies in ([chat()], list(chat(stream=True))):
        assert replies[0].prompt_token_ids == expected.prompt_token_ids
        assert tokens_of(replies) == [output.token_ids for output in expected.outputs]

    (expected,) = llm.generate("Once", params)
    complete = partial(server.client.completions.create, **call, prompt="Once")
    for replies in ([complete()], list(complete(stream=True))):
        assert replies[0].choices[0].prompt_token_ids == expected.prompt_token_ids
        assert tokens_of(replies) == [output.token_ids for output in expected.outputs]


def test_tokenize_and_detokenize(server, llm):
    def post(path, **body):
        return json.loads(server.fetch(path, body)[1])

    counted = post("/tokenize", prompt="Où?", add_special_tokens=False)
    assert (counted["count"], counted["max_model_len"]) == (4, 512)
    assert post("/detokenize", tokens=counted["tokens"]) == {"prompt": "Où?"}
    assert post("/tokenize", prompt="Où?")["tokens"] == [BOS, *counted["tokens"]]
    assert (
        post("/tokenize", messages=HELLO)["tokens"] == llm.chat(HELLO, SamplingParams(max_tokens=0))[0].prompt_token_ids
    )
    assert "token id" in post("/detokenize", tokens=[9999])["error"]["message"]


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.client.completions.create(**LONG | {"max_tokens": 9}, stream=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 9


def test_fields_that_ask_for_nothing_are_accepted(server):
    nothing = {"tools": [], "tool_choice": "auto", "logit_bias": {}, "response_format": {"type": "text"}, "stop": None}
    nothing |= {"store": False, "service_tier": "auto", "parallel_tool_calls": False, "functions": [], "audio": None}
    assert server.fetch("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1} | nothing)[0] == 200


@pytest.mark.parametrize(
    ("path", "prompt"),
    [("completions", {"prompt": ["Salted. " * 9]}), ("chat/completions", {"messages": HELLO * 9})],
)
def test_cache_salt_parts_the_cache(server, path, prompt):
    def hits(salt):
        reply = json.loads(server.fetch(f"/v1/{path}", {**prompt, "max_tokens": 1, "cache_salt": salt})[1])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hits(salt) for salt in ("ann", "bob", "ann")] == [False, False, True]


def test_hints_do_not_change_the_reply(server):
    call = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "temperature": 0}
    hints = {"store": True, "verbosity": "low", "service_tier": "flex", "reasoning_effort": "none"}
    hints |= {"prompt_cache_options": {"ttl": "30m"}, "prediction": {"type": "content", "content": "Hi"}}
    hinted = server.client.chat.completions.create(**call, **hints)
    assert hinted.choices == server.client.chat.completions.create(**call).choices
    assert hinted.service_tier == "default"


def test_explicit_caching_needs_a_breakpoint(server):
    def hits_again(**part):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Explicit. " * 9, **part}]}]
        call = {"model": "tiny", "messages": messages, "max_tokens": 1, "prompt_cache_options": {"mode": "explicit"}}
        usages = [server.client.chat.completions.create(**call).usage for _ in range(2)]
        return usages[1].prompt_tokens_details.cached_tokens > 0

    assert hits_again(prompt_cache_breakpoint={"mode": "explicit"}) and not hits_again()


def test_obfuscated_chunks_do_not_tell_their_tokens_length(server):
    body = {"prompt": "a", "seed": 1, "max_tokens": 30, "stream": True, "stream_options": {"include_obfuscation": True}}
    events = server.fetch("/v1/completions", body)[1].split("\n\n")[:-2]
    assert len({len(event) % 64 for event in events}) == 1
    assert len({len(json.loads(event.removeprefix("data: "))["obfuscation"]) for event in events}) > 1


@pytest.mark.parametrize("length", [600, 9000], ids=["counted", "far beyond"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_has_openais_code(server, length, stream):
    with pytest.raises(openai.BadRequestError) as of_chat:
        messages = [{"role": "user", "content": "a" * length}]
        server.client.chat.completions.create(model="tiny", messages=messages, stream=stream)
    with pytest.raises(openai.BadRequestError) as of_completion:
        server.client.completions.create(model="tiny", prompt="a" * length, stream=stream)
    assert of_chat.value.code == of_completion.value.code == "context_length_exceeded"


def test_a_server_with_no_key_logs_refusals_and_refuses_other_sites(tiny):
    with serving(tiny) as server:
        server.fetch("/v1/completions", {"prompt": "a", "top_p": 2})
        assert "POST '/v1/completions': 400, top_p must be" in server.process.stderr.readline()
        server.fetch("/v1/completions", {"prompt": "a", "guided_json": {"format": "\x1b[2J", "type": "string"}})
        assert r"\x1b[2J" in server.process.stderr.readline()
        server.client.models.list()  # A call that succeeds, and has no id of its own, is not logged.
        server.client.models.list(extra_headers={"X-Request-Id": "trace-7"})
        assert server.process.stderr.readline() == "trace-7 GET '/v1/models': 200\n"
        with pytest.raises(openai.PermissionDeniedError, match="api-key"):
            server.client.models.list(extra_headers={"Origin": "https://pages.example"})
        with pytest.raises(openai.PermissionDeniedError, match="api-key"):
            server.client.models.list(extra_headers={"Origin": "http://a.example", "Sec-Fetch-Site": "same-origin"})
        for origin in ("http://localhost:3000", "http://app.localhost", "https://proxy.example"):
            assert server.client.models.list(extra_headers={"Origin": origin, "Sec-Fetch-Site": "same-origin"}).data


def test_priorities_deadlines_and_the_queues_figures(tiny):
    with serving(tiny, "--max-num-seqs=1") as server:
        batch = {"model": "tiny", "prompt": "a", "n": 200, "max_tokens": 500, "stream": True}
        with server.client.completions.create(**batch, extra_body={"priority": 1, "ignore_eos": True}) as stream:
            next(stream)
            assert server.metric("num_requests_running") == 1 and server.metric("num_requests_waiting") > 100
            urgent = server.client.responses.create(model="tiny", input="a", max_output_tokens=2)
            assert urgent.usage.output_tokens and server.metric("num_preemptions_total") == 1
            late = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9, "priority": 2, "deadline": 0.01}
            assert json.loads(server.fetch("/v1/messages", late)[1])["stop_reason"] == "deadline"
            assert json.loads(server.fetch("/v1/chat/completions", late)[1])["choices"][0]["stop_reason"] == "deadline"
            assert server.fetch("/v1/messages", late | {"priority": "high"})[0] == 400
        bucket = 'outrider_request_queue_time_seconds_bucket{le="+Inf",model_name="tiny"} 2.0'
        assert bucket in server.fetch("/metrics")[1]


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 512
    assert server.fetch("/health", key="")[0] == 200
    names = "generated_tokens_total", "time_to_first_token_seconds_count"
    before = [server.metric(name) for name in names]
    server.client.completions.create(**LONG | {"max_tokens": 5})
    assert [server.metric(name) for name in names] == [before[0] + 5, before[1] + 1]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 9000, 400, "nests deeper"),
        (b'{"prompt": ' + b"[" * 900 + b"]" * 900 + b"}", 400, "nests deeper"),
        ({"prompt": "a", "n": 16, "logprobs": 256, "max_tokens": 256}, 400, "the limit is 1,000,000"),
        ([], 400, "JSON object"),
        ({}, 400, "prompt is missing"),
        ({"prompt": "a", "logit_bias": {"9999": 2}}, 400, "logit_bias"),
        ({"prompt": "a", "response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"prompt": "a", "guided_regex": "("}, 400, "cannot be enforced"),
        ({"prompt": "a", "guided_regex": "a", "allowed_token_ids": [5]}, 400, "allow no token"),
        ({"prompt": "a", "verbosity": "chatty"}, 400, "verbosity must be one of"),
        ({"prompt": "a", "web_search_options": {}}, 400, "web_search_options"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "temprature": 0}, 400, "temprature"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, 400, "needs stream"),
        ({"prompt": ["a", "a" * 600], "stream": True}, 400, "context"),
        ({"prompt": "a", "n": 65}, 400, "limit is 64"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
        ({"prompt": "a" * 10000}, 413, "10000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_have_openais_shape(server, body, status, cause):
    got, text = server.fetch("/v1/completions", body)
    error = json.loads(text)["error"]
    assert (got, error.keys()) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


def test_the_client_understands_refusals(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="there are no tools"):
        server.client.chat.completions.create(model="tiny", messages=HELLO, tool_choice="required")
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="tiny", input="a")


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_disconnect_aborts(server, stream):
    requests, tokens = server.metric("requests_total"), server.metric("generated_tokens_total")
    body = json.dumps({"prompt": "a", "n": 64, "max_tokens": 500, "ignore_eos": True, "stream": stream})
    headers = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2]))) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("sequences_in_flight") == 64 and server.metric("kv_usage") > 0)
        with pytest.raises(openai.RateLimitError, match="queue"):
            server.client.completions.create(**LONG)
    wait_until(lambda: server.metric("requests_total") == requests + 1)
    assert server.metric("generated_tokens_total") - tokens < 64 * 500
    assert server.metric("sequences_in_flight") == server.metric("kv_usage") == 0


def test_the_client_example(server, llm):
    environment = os.environ | {"OUTRIDER_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, ROOT / "examples/http_client.py", server.address], capture_output=True, env=environment
    )
    expected = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=24))[0].outputs[0].text
    assert done.stdout.decode() == expected + "\n", done.stderr


def test_sigterm_drains(tiny):
    with serving(tiny) as server:
        chunks = server.client.completions.create(**LONG, stream=True, stream_options={"include_usage": True})
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 500
        assert server.process.wait() == 143
        assert "Traceback" not in server.process.stderr.read()


def test_calls_that_outlast_the_drain_get_an_error(tiny):
    with serving(tiny, "--drain-seconds=0") as server:
        chunks = server.client.completions.create(**LONG, n=64, stream=True)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="closed"):
            list(chunks)
        assert server.process.wait() == 143


def test_a_pipeline_that_keeps_dying_fails_its_streams_and_its_health(tiny):
    with serving(tiny, "--pipeline-parallel-size=2") as server:
        chunks = server.client.completions.create(**LONG, n=16, stream=True)
        while server.fetch("/health")[0] == 200:
            with suppress(psutil.NoSuchProcess):
                for rank in psutil.Process(server.process.pid).children():
                    rank.kill()
        with pytest.raises(openai.APIError, match="SIGKILL; it has failed 4 times"):
            list(chunks)
        assert server.fetch("/health")[0] == server.fetch("/v1/completions", {"prompt": "a"})[0] == 503


def test_help_does_not_import_torch():
    done = run_python("-X", "importtime", "-m", "runtime.serve", "--help")
    assert "--api-key" in done.stdout and "torch" not in done.stderr


def test_a_missing_extra_is_one_line():
    script = "import runpy, sys; sys.modules['aiohttp'] = None; runpy.run_module('runtime.serve', run_name='__main__')"
    done = run_python("-c", script, "--model=any")
    assert (done.returncode, done.stderr) == (2, "error: the server needs its extra: pip install 'outrider[serve]'\n")


def test_a_port_in_use_is_one_line(server, tiny):
    port = server.address.rpartition(":")[2]
    done = run_python("-m", "runtime.serve", "--model", tiny, "--port", port)
    assert (done.returncode, done.stderr) == (
        1,
        f"error: cannot listen on 127.0.0.1 port {port}: Address already in use\n",
    )
