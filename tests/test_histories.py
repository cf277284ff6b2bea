"""Whatever history a client sends reaches the prompt, however strict the template, and its text stays text."""

import dataclasses
import json
import random

import pytest

from runtime.api.text.chat import ChatTemplate
from runtime.api.text.tokenizer import Tokenizer
from runtime.model.loading.describe import load_config
from tests.support import EOS
from tests.test_tools import PAST_CALL, TOOLS, tool

pytestmark = pytest.mark.xdist_group("tools")


def template(rule="", content="m.content", before="{{ tools | tojson if tools }}", shown="true"):
    """It shows everything, but refuses a message for which `rule` holds. The tags tell how its model calls."""
    refusal = f"{{{{ raise_exception('no') if {rule} }}}}" if rule else ""
    return (
        f"{before}{{% for m in messages if {shown} %}}{refusal}[{{{{ m.role }}}}]{{{{ {content} }}}}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.id }}{{ call.function | tojson }}{% endfor %}"
        "{{ '@' ~ m.tool_call_id if m.tool_call_id }}{% endfor %}"
    )


ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != loop.index is odd }}{% endfor %}{{ tools | tojson if tools }}"
)
STRICT_TEMPLATES = {
    "system first": template("m.role == 'system' and not loop.first"),
    "later systems dropped": template(content="m.content if m.role != 'system' or loop.first else ''"),
    "no system": template("m.role == 'system'"),
    "system only before a last user": template(shown="m.role != 'system' or messages[-1].role == 'user'"),
    "alternating": template(before=ALTERNATING),
    "a user needed": template("'user' not in messages | map(attribute='role')"),
    "no empty reply": template("m.role == 'assistant' and not (m.content or m.tool_calls)"),
    "ids of nine": template("m.role == 'tool' and m.tool_call_id | length != 9"),
    "results named": template("m.role == 'tool' and not m.tool_call_id"),
    "one call": template("m.tool_calls | length > 1"),
    "no results": template(shown="m.role != 'tool'"),
    "whole tools": template(before="{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"),
    "tools in a message": template(content="m.content + (m.tools or '')", before=""),
    "plain": "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}",
}
BARE_TOOL = {"type": "function", "function": {"name": "bare"}}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    loaded = Tokenizer.load(dataclasses.replace(load_config(str(tiny)), context=10_000))
    assert loaded is not None
    return loaded


@pytest.fixture
def prompt_of(tokenizer):
    return lambda source, messages, **fields: ChatTemplate(tokenizer, source=source).apply(
        {"messages": messages, **fields}
    )


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def random_history(draw):
    """The messages, and the words that must reach the prompt."""
    words = []

    def text(ending="</s>"):
        words.append(f"word{len(words)}.")
        return words[-1] + ending

    messages = []
    for role in draw.choices(
        ["system", "developer", "user", "user", "assistant", "empty", "calls"], k=draw.randint(1, 6)
    ):
        if role == "calls":
            ids = [
                draw.choice([None, index, f"call_{index}", f"abcdefgh{index}"]) for index in range(draw.randint(1, 3))
            ]
            calls = [
                {"id": each, "function": {"name": "say", "arguments": json.dumps({"text": text()})}} for each in ids
            ]
            messages.append(said("assistant", None, tool_calls=calls, reasoning="</s>"))
            messages += [said("tool", text(), tool_call_id=each) for each in draw.sample(ids, len(ids))]
        elif role == "empty":
            messages.append(said("assistant", None, tool_calls=[], refusal=None, audio=None))
        elif role == "assistant":
            messages.append(said(role, text(ending="")))
        else:
            messages.append(said(role, text() if draw.random() < 0.5 else [{"type": "text", "text": text()}]))
    return messages, words


@pytest.mark.parametrize("strictness", STRICT_TEMPLATES)
def test_any_history_reaches_the_prompt_as_text(tokenizer, strictness):
    draw, chat = random.Random(0), ChatTemplate(tokenizer, source=STRICT_TEMPLATES[strictness])
    for _ in range(30):
        (messages, words), tools = random_history(draw), draw.choice([None, [BARE_TOOL]])
        prompt = chat.apply({"messages": messages, "tools": tools})
        assert [prompt.text.count(word) for word in words] == [1] * len(words), messages
        assert ("bare" in prompt.text) == bool(tools) and EOS not in prompt.tokens


def test_what_a_template_takes_is_not_changed(tokenizer, prompt_of):
    call = PAST_CALL | {"id": "call_1", "function": {"name": "add", "arguments": {}}}
    messages = [said(role, role) for role in ("system", "system", "assistant", "user", "user", "system")]
    messages += [said("assistant", "", tool_calls=[call, call]), said("tool", "5", tool_call_id="call_1")]
    expected = tokenizer.hf.apply_chat_template(messages, [BARE_TOOL], chat_template=template(), tokenize=False)
    assert prompt_of(template(), messages, tools=[BARE_TOOL]).text == expected


def test_turns_that_a_template_cannot_part_are_merged(prompt_of):
    messages = [said("system", "a"), said("developer", "b"), said("user", "c"), said("user", "d")]
    assert prompt_of(STRICT_TEMPLATES["system first"], messages).text == "[system]a\n\nb[user]c[user]d"
    assert prompt_of(STRICT_TEMPLATES["alternating"], messages).text == "[system]a[system]b[user]c\n\nd"


def test_each_result_stays_with_its_call(prompt_of):
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "fg"]
    results = [said("tool", name.upper(), tool_call_id=name) for name in "gf"]
    text = prompt_of(STRICT_TEMPLATES["one call"], [said("assistant", None, tool_calls=calls), *results]).text
    assert text == "".join(
        f'[assistant]<tool_call>call0000{index}{{"name": "{name}", "arguments": {{}}}}'
        f"[tool]{name.upper()}@call0000{index}"
        for index, name in enumerate("fg")
    )


def test_results_come_in_the_order_of_their_calls(prompt_of):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [said("tool", name.upper(), tool_call_id=name) for name in "gf"]
    text = prompt_of(template(), [said("assistant", None, tool_calls=calls), *results]).text
    assert text.endswith("[tool]F@f[tool]G@g")


def test_a_workaround_spares_what_its_template_takes(prompt_of):
    assert prompt_of(STRICT_TEMPLATES["alternating"], [said("system", "a")]).text == "[system]a"
    source = template(before="{% for t in tools %}{{ t.function.description + t | tojson }}{% endfor %}")
    described = TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": ""}}
    assert json.dumps(described) in prompt_of(source, [said("user", "a")], tools=[described]).text


def test_a_result_may_list_objects_that_have_a_type(prompt_of):
    result = [{"type": "rain", "mm": 3}]
    assert prompt_of(template(), [said("tool", result)]).text == "[tool]" + json.dumps(result)


def test_a_malformed_response_template_refuses_only_replies_that_need_it(tokenizer, prompt_of, monkeypatch):
    monkeypatch.setattr(tokenizer.hf, "response_template", {"fields": 3}, raising=False)
    assert prompt_of(template(), [said("user", "a")]).text == "[user]a"
    for fields in ({"tools": TOOLS}, {"separate_reasoning": True}):
        with pytest.raises(ValueError, match="response_template"):
            prompt_of(template(), [said("user", "a")], **fields)


def test_a_type_that_is_a_list_becomes_a_union_for_a_template_that_cannot_take_one(prompt_of):
    listing = "{% for t in tools %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    source = template(before=listing + "{{ p.type + '.' if p.type else p | tojson }}{% endfor %}{% endfor %}")
    text = prompt_of(source, [said("user", "")], tools=[tool("f", a={"type": ["string", "null"]})]).text
    assert text == 'f{"anyOf": [{"type": "string"}, {"type": "null"}]}[user]'


@pytest.mark.parametrize(
    "reply",
    [
        said("assistant", "So.", reasoning="Hm."),
        said("assistant", "So.", reasoning_content="Hm."),
        said("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]),
        said("assistant", [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "So."]),
    ],
)
def test_reasoning_reaches_a_template_as_a_field_or_as_a_part(prompt_of, reply):
    by_part = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '(' + part.thinking + ')' if part.thinking else part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    by_field = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}"
    for source in (by_part, by_field):
        assert prompt_of(source, [reply]).text == "(Hm.)So."
    assert prompt_of("{% for m in messages %}{{ m.content }}{% endfor %}", [reply]).text == "So."


def test_refusals_older_calls_and_results_that_are_json(prompt_of):
    messages = [
        said("assistant", None, refusal="No."),
        said("assistant", [{"type": "refusal", "refusal": "Never."}]),
        said("assistant", None, function_call={"name": "f", "arguments": "null"}),
        said("function", {"sum": 5}, name="f"),
    ]
    assert prompt_of(template(), messages).text == (
        '[assistant]No.[assistant]Never.[assistant]<tool_call>{"name": "f", "arguments": {}}[tool]{"sum": 5}'
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("user", None), "must be text"),
        (said("user", [{"type": "image_url", "image_url": {}}]), "not text"),
        (said("tool", [{"type": "image_url", "image_url": {}}]), "not text"),
        (said("assistant", None, audio={"id": "a"}), "audio"),
        (said("assistant", "a", reasoning=3), "reasoning of messages"),
    ],
)
def test_what_is_not_text_is_refused(prompt_of, message, cause):
    with pytest.raises(ValueError, match=cause):
        prompt_of(template(), [message])


@dataclasses.dataclass
class Note:
    text: str


@pytest.mark.parametrize(
    ("shown", "fields"),
    [
        ("mood", {"chat_template_kwargs": {"mood": "</s>"}}),
        ("notes | tojson", {"chat_template_kwargs": {"notes": [{"</s>": 1}]}}),
        ("note.text", {"chat_template_kwargs": {"note": Note("</s>")}}),
        ("bos_token", {"chat_template_kwargs": {"bos_token": "</s>"}}),
        ("messages[0].name", {"messages": [said("assistant", "", name="</s>")]}),
        ("messages[0].reasoning_content", {"messages": [said("assistant", "", reasoning="</s>")]}),
        ("tools | string ~ '<tool_call>'", {"tools": [TOOLS[0] | {"note": "</s>"}]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_field_becomes_a_special_token(tokenizer, prompt_of, shown, fields):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{{ " + shown + " }}</s>"
    prompt = prompt_of(source, **{"messages": [said("user", "")]} | fields)
    assert prompt.text.count("</s>") == 2 and prompt.tokens.count(EOS) == 1
    assert tokenizer.decode(prompt.tokens) == prompt.text
