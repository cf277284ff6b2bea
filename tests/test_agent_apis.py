"""The Responses and Messages APIs through their official clients, on a model that follows a script."""

import json
import socket

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import edit_json, wait_until
from tests.test_http import KEY, serving
from tests.test_tools import ANSWER, QUESTION, SEVENS, TOOLS, Sum, write_scripted

pytestmark = pytest.mark.xdist_group("agent_apis")

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CUSTOM_TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
RESPONSE = {"model": "tiny", "input": QUESTION}
MESSAGE = {"model": "tiny", "messages": QUESTION, "max_tokens": 1000}
BODIES = {"/v1/responses": RESPONSE, "/v1/messages": MESSAGE}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), special_markers=True)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')  # The clients set no temperature.
    edit_json(folder / "config.json", max_position_embeddings=16384)  # A call can then run until it is aborted.
    with serving(folder, f"--api-key={KEY}", "--max-body-bytes=20000", "--max-queued-seqs=1") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.address, api_key=KEY, max_retries=0, http_client=direct) as client:
        yield client


def response_to(server, stream, **fields):
    if not stream:
        return server.client.responses.create(**RESPONSE | fields)
    with server.client.responses.stream(**RESPONSE | fields) as events:
        return events.get_final_response()


def message_to(claude, stream, **fields):
    if not stream:
        return claude.messages.create(**MESSAGE | fields)
    with claude.messages.stream(**MESSAGE | fields) as events:
        return events.get_final_message()


def events_of(server, path, **fields):
    status, text = server.fetch(path, BODIES[path] | fields | {"stream": True})
    assert status == 200, text
    named = [event.split("\n") for event in text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    return events


@both_ways
def test_openais_client_completes_a_tool_loop(server, stream):
    first = response_to(server, stream, tools=FUNCTIONS)
    reasoning, *calls = first.output
    assert (first.status, reasoning.content[0].text) == ("completed", "Two sums.")
    assert first.usage.output_tokens_details.reasoning_tokens == 1
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("add", {"a": a, "b": 3}) for a in (2, 4)]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "5"} for call in calls]
    last = response_to(server, stream, tools=FUNCTIONS, input=[*QUESTION, *first.output, *results])
    assert last.output_text == "It is 5."
    assert 0 < last.usage.input_tokens_details.cached_tokens < last.usage.input_tokens


@both_ways
def test_anthropics_client_completes_a_tool_loop(claude, stream):
    first = message_to(claude, stream, tools=CUSTOM_TOOLS)
    thinking, *calls = first.content
    assert (first.stop_reason, thinking.thinking, bool(thinking.signature)) == ("tool_use", "Two sums.", True)
    assert [(call.name, call.input) for call in calls] == [("add", {"a": a, "b": 3}) for a in (2, 4)]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "5"} for call in calls]
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = message_to(claude, stream, tools=CUSTOM_TOOLS, messages=history)
    assert (last.stop_reason, [block.text for block in last.content]) == ("end_turn", ["It is 5."])
    counted = claude.messages.count_tokens(model="tiny", tools=CUSTOM_TOOLS, messages=history)
    assert 0 < last.usage.cache_read_input_tokens == counted.input_tokens - last.usage.input_tokens


@both_ways
def test_anthropics_tool_runner_goes_on_without_a_thread(claude, stream):
    sums = []

    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Adds."""
        sums.append(a + b)
        return str(a + b)

    last = claude.beta.messages.tool_runner(**MESSAGE, tools=[add], stream=stream).until_done()
    assert (sorted(sums), last.content[0].text) == ([5, 7], "It is 5.")


def test_a_named_tool_is_called_and_none_is_not(server, claude):
    named = response_to(server, False, tools=FUNCTIONS, tool_choice={"type": "function", "name": "add"})
    assert [json.loads(call.arguments) for call in named.output[1:]] == [SEVENS]
    named = message_to(claude, False, tools=CUSTOM_TOOLS, tool_choice={"type": "tool", "name": "add"})
    assert [call.input for call in named.content[1:]] == [SEVENS]
    assert response_to(server, False, tools=FUNCTIONS, tool_choice="none").output_text == ANSWER
    assert message_to(claude, False, tools=CUSTOM_TOOLS, tool_choice={"type": "none"}).content[1].text == ANSWER


def test_an_answer_follows_its_schema(server, claude):
    assert server.client.responses.parse(**RESPONSE, text_format=Sum).output_parsed == Sum(total=5, sure=True)
    assert claude.messages.parse(**MESSAGE, output_format=Sum).parsed_output == Sum(total=5, sure=True)


@both_ways
def test_a_message_says_why_it_ended(claude, stream):
    stopped = message_to(claude, stream, tools=CUSTOM_TOOLS, tool_choice={"type": "none"}, stop_sequences=["sure"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "sure")
    assert stopped.content[1].text == '{"total": 5, "'
    cut = message_to(claude, stream, max_tokens=2)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)


def test_the_events_of_a_response_follow_the_specification(server):
    events = events_of(server, "/v1/responses", tools=FUNCTIONS, parallel_tool_calls=False)
    events_of_text = events_of(server, "/v1/responses", tools=FUNCTIONS, tool_choice="none", max_output_tokens=4)
    for event in (*events, *events_of_text):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    assert events_of_text[-1]["type"] == "response.incomplete"
    cut = Response.model_validate(events_of_text[-1]["response"])
    assert (cut.incomplete_details.reason, cut.output_text) == ("max_output_tokens", ANSWER)
    assert [item.status for item in cut.output] == ["completed", "incomplete"]


def test_the_events_of_a_message_follow_the_specification(server):
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    events = events_of(server, "/v1/messages", tools=CUSTOM_TOOLS, tool_choice=one_call)
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop", "message_delta", "message_stop"),
    ]


def test_a_failure_within_a_stream_is_raised_by_each_client(server, claude):
    (letter,) = json.loads(server.fetch("/tokenize", {"prompt": "a", "add_special_tokens": False})[1])["tokens"]
    dead_end = {"guided_regex": "aaab", "allowed_token_ids": [letter]}
    *_, error, failed = events_of(server, "/v1/responses", **dead_end)
    assert (error["code"], failed["response"]["status"]) == ("generation_failed", "failed")
    assert events_of(server, "/v1/messages", **dead_end)[-1]["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.APIError, match="cannot be followed"):
        response_to(server, True, extra_body=dead_end)
    with pytest.raises(anthropic.APIStatusError, match="cannot be followed"):
        message_to(claude, True, extra_body=dead_end)


@pytest.mark.parametrize(
    ("fields", "key", "status", "kind"),
    [
        ({}, "wrong", 401, "authentication_error"),
        ({"model": "other"}, KEY, 404, "not_found_error"),
        ({"user": "a" * 20000}, KEY, 413, "request_too_large"),
        ({"temperature": -1, "stream": True}, KEY, 400, "invalid_request_error"),
    ],
    ids=["key", "model", "size", "field"],
)
def test_a_refusal_has_its_apis_shape(server, fields, key, status, kind):
    for path in ("/v1/messages", "/v1/messages/count_tokens")[: 1 if status == 400 else 2]:
        got, text = server.fetch(path, MESSAGE | fields, key)
        assert (got, json.loads(text)["type"], json.loads(text)["error"]["type"]) == (status, "error", kind)
    got, text = server.fetch("/v1/responses", RESPONSE | fields, key)
    assert (got, json.loads(text)["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_anthropics_client_understands_refusals(claude):
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**MESSAGE)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.models.retrieve("other")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message_to(claude, True, messages=[{"role": "user", "content": "a" * 17000}])


@both_ways
@pytest.mark.parametrize("path", BODIES)
def test_a_full_queue_refuses_and_a_disconnect_aborts(server, claude, path, stream):
    tokens = server.metric("generated_tokens_total")
    body = json.dumps(BODIES[path] | {"max_tokens": 16000, "ignore_eos": True, "stream": stream})
    headers = f"Host: localhost\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2]))) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("kv_usage") > 0)
        refusals = [server.fetch(*each) for each in BODIES.items()]
    assert [status for status, _ in refusals] == [429, 429]
    assert "queue_full" in refusals[0][1] and "rate_limit_error" in refusals[1][1]
    wait_until(lambda: server.metric("kv_usage") == 0)
    assert server.metric("generated_tokens_total") - tokens < 16000


def test_a_request_id_is_returned_if_it_is_safe_and_else_made(server, claude):
    def id_for(given, **fields):
        headers = {} if given is None else {"X-Request-Id": given}
        with server.client.responses.with_streaming_response.create(**RESPONSE, **fields, extra_headers=headers) as raw:
            raw.read()
            return raw.headers["X-Request-Id"]

    assert id_for("trace-1") == id_for("trace-1", stream=True) == "trace-1"
    made = [id_for(given) for given in (None, None, "a" * 129, "two words", "a\tb")]
    assert len(set(made)) == 5 and all(each.startswith("req_") for each in made)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        message_to(claude, False, model="other", extra_headers={"X-Request-Id": "trace-2"})
    assert refusal.value.request_id == "trace-2"
