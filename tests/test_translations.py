"""What the bodies of the Responses and Messages APIs become, below the server."""

import copy
import json
from dataclasses import replace

import pytest

from runtime import SamplingParams
from runtime.api.server.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support import BOS, EOS, frontend_of

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"TEXT key": {"type": "string", "description": "TEXT property"}}}
ARGUMENTS = {"TEXT key": "TEXT value"}
FUNCTION = {"name": "f", "description": "TEXT tool"}
CALL = {"id": "TEXT id", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}}
# Each of these three bodies holds the same conversation, and has the word TEXT wherever a caller may write freely.
AS_CHAT = {
    "messages": [
        {"role": "system", "content": "TEXT system"},
        {"role": "user", "content": "TEXT question"},
        {"role": "assistant", "reasoning": "TEXT thought", "content": "TEXT remark", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "TEXT id", "content": "TEXT result"},
        {"role": "user", "content": "TEXT more"},
    ],
    "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    "response_format": {"type": "json_schema", "schema": {"type": "integer"}},
}
AS_RESPONSES = {
    "instructions": "TEXT system",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "TEXT question"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "TEXT thought"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "TEXT remark"}]},
        {"type": "function_call", "call_id": "TEXT id", **CALL["function"]},
        {"type": "function_call_output", "call_id": "TEXT id", "output": "TEXT result"},
        {"role": "user", "content": "TEXT more"},
    ],
    "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA, "strict": None}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "json_schema", "name": "count", "schema": {"type": "integer"}}, "verbosity": "low"},
    "reasoning": {"summary": "auto"},
    "max_output_tokens": 2,
    "store": True,
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "b"},
    "background": False,
}
AS_MESSAGES = {
    "system": [{"type": "text", "text": "TEXT system", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "TEXT question"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "TEXT thought", "signature": "any"},
                {"type": "redacted_thinking", "data": "any"},
                {"type": "text", "text": "TEXT remark"},
                {"type": "tool_use", "id": "TEXT id", "name": "f", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "TEXT id", "content": "TEXT result", "is_error": False},
                {"type": "text", "text": "TEXT more"},
            ],
        },
    ],
    "tools": [FUNCTION | {"input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    "output_config": {"format": {"type": "json_schema", "schema": {"type": "integer"}}, "effort": "low"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["end"],
    "max_tokens": 2,
    "metadata": {"user_id": "a"},
    "service_tier": "standard_only",
    "cache_control": {"type": "ephemeral"},
}
SHOWS_EVERYTHING = (
    "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}"
    "{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.id }}{{ c.function | tojson }}{% endfor %}"
    "{% endfor %}"
)
LEAST = {
    COMPLETIONS: {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}
translated = pytest.mark.parametrize(
    ("api", "body"), [(RESPONSES, AS_RESPONSES), (MESSAGES, AS_MESSAGES)], ids=["responses", "messages"]
)


def prompt_for(llm, api, body, source=SHOWS_EVERYTHING):
    intake = frontend_of(llm).intake
    return intake.tokenise(api.parse(body).prompts[0], template=intake.template_of(source))


def reply_to(api, body, llm):
    return api.reply(api.parse(body), "id", "tiny", frontend_of(llm).intake.tokenizer, False)


@translated
def test_a_conversation_becomes_the_chats_prompt(llm, api, body):
    prompt = prompt_for(llm, api, body)
    assert prompt.tokens == prompt_for(llm, CHAT, AS_CHAT).tokens and "TEXT thought" in prompt.text
    assert api.parse(body).sampling["structured_outputs"] == {"json": {"type": "integer"}}


@translated
def test_no_text_becomes_a_special_token(llm, api, body):
    hostile = json.loads(json.dumps(body).replace("TEXT", "</s><s>"))
    for source in (SHOWS_EVERYTHING, None):
        prompt = prompt_for(llm, api, hostile, source)
        assert prompt.text.count("</s><s>") == prompt_for(llm, api, body, source).text.count("TEXT") >= 10
        assert (prompt.tokens.count(BOS), prompt.tokens.count(EOS)) == (1, 0)


def test_a_last_message_from_the_assistant_is_continued(llm):
    body = LEAST[MESSAGES] | {"messages": [*HELLO, {"role": "assistant", "content": "</s> Well,"}]}
    prompt = prompt_for(llm, MESSAGES, body, None)
    assert prompt.text.endswith("[assistant]</s> Well,") and EOS not in prompt.tokens


def test_the_model_is_told_that_a_tool_failed(llm):
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "no such city", "is_error": True}
    body = LEAST[MESSAGES] | {"messages": [{"role": "user", "content": [failed]}]}
    assert "Error:\nno such city" in prompt_for(llm, MESSAGES, body).text


@pytest.mark.parametrize(
    ("api", "fields", "variables"),
    [
        (RESPONSES, {"reasoning": {"effort": "low"}}, "True True low"),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "False False none"),
        (MESSAGES, {}, "  "),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "False False "),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 5000}}, "True True medium"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "True True high"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "True True low"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"thinking": 0}}, "True 0 high"),
    ],
)
def test_reasoning_settings_reach_the_template(llm, api, fields, variables):
    source = "{{ messages[0].content }}{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}"
    assert prompt_for(llm, api, LEAST[api] | fields, source).text == "Hello" + variables


@pytest.mark.parametrize("api", LEAST, ids=lambda api: api.url)
def test_scheduling_fields_and_the_salt_reach_the_prompt(api):
    fields = {"priority": -3, "deadline": 1.5, "cache_salt": "ann"}
    (prompt,) = api.parse(LEAST[api] | fields).prompts
    assert fields.items() <= prompt.items()


def test_each_api_reports_a_deadline(llm):
    (result,) = llm.chat(HELLO, SamplingParams(max_tokens=2))
    result.outputs[0] = replace(result.outputs[0], finish_reason="abort", stop_reason="deadline")
    chat, response, message = (
        reply_to(api, LEAST[api], llm).whole([result], True) for api in (CHAT, RESPONSES, MESSAGES)
    )
    assert (chat["choices"][0]["finish_reason"], chat["choices"][0]["stop_reason"]) == ("abort", "deadline")
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "deadline"})
    assert (message["stop_reason"], message["stop_sequence"]) == ("deadline", None)


def test_a_message_that_fills_the_context_says_so(llm):
    body = {"messages": [{"role": "user", "content": "a" * 490}], "max_tokens": 100}
    results = llm.chat(body["messages"], SamplingParams(max_tokens=100, ignore_eos=True))
    assert reply_to(MESSAGES, body, llm).whole(results, True)["stop_reason"] == "model_context_window_exceeded"


def from_the_user(block):
    return [{"role": "user", "content": [block]}]


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
IMAGE_AS_A_RESULT = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]}


@pytest.mark.parametrize(
    ("api", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation is not supported"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, r"tools\[0\] has the type 'web_search'"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "'file_search'"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        (RESPONSES, {"input": from_the_user({"type": "input_file", "file_id": "a"})}, "not text.*input_file"),
        (RESPONSES, {"input": [IMAGE_AS_A_RESULT]}, r"input\[0\].output\[0\].*not text"),
        (RESPONSES, {"input": [HELLO[0] | {"images": ["a.png"]}]}, "only text is taken"),
        (RESPONSES, {"input": []}, "one or more items"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"messages": HELLO * 2}, "'messages' is not supported"),
        (RESPONSES, {"n": 2}, "'n' is not supported"),
        (RESPONSES, {"temprature": 0}, "temprature"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is missing"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (MESSAGES, {"messages": from_the_user(IMAGE)}, "'image'.*only text"),
        (MESSAGES, {"messages": from_the_user({"type": "document"})}, "'document'.*only text"),
        (MESSAGES, {"messages": from_the_user({"type": "tool_result", "content": [IMAGE]})}, "not text"),
        (MESSAGES, {"system": [IMAGE]}, "not text"),
        (MESSAGES, {"messages": []}, "one or more messages"),
        (MESSAGES, {"output_format": {"type": "json_schema"}}, "a schema"),
        (MESSAGES, {"return_token_ids": True}, "'return_token_ids' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(api, fields, cause):
    with pytest.raises(ValueError, match=cause):
        api.parse(LEAST[api] | fields)


def places_in(value, path=()):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places_in(member, (*path, key))


@translated
def test_any_value_in_any_field_gives_a_prompt_or_a_value_error(llm, api, body):
    intake, outcomes = frontend_of(llm).intake, set()
    for *parents, key in places_in(body):
        for value in (None, True, -1, 1e999, "", "\ud800", [], [[]], [{}], {}, {"type": []}):
            holder = changed = copy.deepcopy(body)
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            try:
                call = api.parse(changed)
                intake.default_params.overridden(**call.sampling)
                outcomes.add(type(intake.tokenise(call.prompts[0]).tokens))
            except ValueError:
                outcomes.add(ValueError)
    assert outcomes == {list, ValueError}
