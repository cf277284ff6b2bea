"""What the body of a call in OpenAI's format asks for, below the server."""

import pytest

from runtime import SamplingParams
from runtime.api.server.openai.calls import parse_chat
from tests.support import frontend_of

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "integer"}


def structure_for(response_format):
    call = parse_chat({"messages": HELLO, "response_format": response_format})
    return call.sampling["structured_outputs"]


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_is_enforced_wherever_clients_put_it(kind):
    assert structure_for({"type": kind, "schema": SCHEMA, "name": "count"}) == {"json": SCHEMA}
    assert structure_for({"type": kind, "json_schema": {"schema": SCHEMA, "strict": None}}) == {"json": SCHEMA}


def test_a_format_with_no_schema_asks_for_any_object():
    assert structure_for({"type": "json_schema", "json_schema": {"name": "reply"}}) == {"json_object": True}


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "text", "schema": SCHEMA}, "must be json_schema"),
        ({"type": "json_object", "value": SCHEMA}, "no field 'value'"),
        ({"type": "json_schema", "json_schema": SCHEMA}, "no field 'type'"),
        ({"type": "json_schema", "schema": {}, "json_schema": {"schema": SCHEMA}}, "two schemas"),
    ],
)
def test_a_schema_that_would_be_ignored_is_refused(response_format, cause):
    with pytest.raises(ValueError, match=cause):
        structure_for(response_format)


def test_the_schema_false_is_not_taken_for_no_constraint():
    with pytest.raises(ValueError, match="must be a JSON schema"):
        SamplingParams(structured_outputs={"json": False})


def test_reasoning_effort_reaches_a_template_that_has_a_setting_for_it(llm):
    def prompt_for(effort, source):
        (prompt,) = parse_chat({"messages": HELLO, "reasoning_effort": effort}).prompts
        intake = frontend_of(llm).intake
        return intake.tokenise(prompt, template=intake.template_of("{{ messages[0].content }} " + source)).text

    assert prompt_for("high", "{{ reasoning_effort }}") == "Hello high"
    assert [prompt_for(each, "{{ enable_thinking }}") for each in ("none", "low")] == ["Hello False", "Hello True"]
    assert [prompt_for(each, "{{ thinking }}") for each in ("none", "low")] == ["Hello False", "Hello True"]
    for effort, source in (("high", "."), ("none", "<think>"), ("high", "{{ messages[0].thinking }}")):
        with pytest.raises(ValueError, match="cannot be honoured"):
            prompt_for(effort, source)


def test_a_default_min_tokens_gives_way_to_a_calls_max_tokens():
    defaults = SamplingParams(min_tokens=8)
    assert [defaults.overridden(max_tokens=most).min_tokens for most in (2, 20, None)] == [2, 8, 8]
    with pytest.raises(ValueError, match="min_tokens"):
        defaults.overridden(max_tokens=2, min_tokens=8)
