"""Formats beyond JSON after a marker: harmony's channels, Gemma 4's quotes, and GLM's and MiniMax's tags."""

# ruff: noqa: F811 (the fixtures are imported)

import itertools
import json
import random

import jsonschema
import pytest
import tokenizers
import transformers

from runtime import LLM, SamplingParams
from runtime.api.text.chat import ChatTemplate
from runtime.api.text.structured.compiler import _Vocabulary
from runtime.api.text.tokenizer import Tokenizer
from runtime.api.text.tools.syntaxes import syntax_in
from tests.support import EOS, VOCAB, script_model, write_checkpoint
from tests.test_calls import (
    ADD_ARGUMENTS,
    BAD_CALLS,
    GOOD_CALLS,
    STRICT,
    follows_its_schema,
    form_of,
    model,  # noqa: F401
    read,
    read_in,
)
from tests.test_histories import prompt_of, said, template, tokenizer  # noqa: F401
from tests.test_tools import ADD, DIGIT, HISTORY, PAST_CALL, QUESTION, SAY, TOOLS, calls_of, tool

pytestmark = pytest.mark.xdist_group("tools")

GEMMA, GLM, GLM_4_7, MINIMAX = "<|tool_call>", "<arg_key>", "</arg_key><arg_value>", "<minimax:tool_call>"
QUOTE = '<|"|>'
HARMONY_TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% for call in m.tool_calls or [] %} to=functions.{{ call.function.name }}<|channel|>commentary{% endfor %}"
    "{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '<|message|>' }}{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>I will.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL_HEADERS = (
    " to=functions.NAME<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.NAME <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.NAME<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.NAME<|channel|>commentary json<|message|>",
    "<|channel|>analysis to=functions.NAME code<|message|>",
    "<|channel|>commentary to=functions.NAME<|message|>",
)


def harmony_call(call, header=CALL_HEADERS[1]):
    return header.replace("NAME", call[0]) + json.dumps(call[1])


@pytest.fixture(scope="module")
def harmony_form(tokenizer):
    chat = ChatTemplate(tokenizer, source=HARMONY_TEMPLATE)
    return lambda constrained=False, **fields: chat.apply({"messages": QUESTION, **fields}, constrained).form


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_each_header_of_a_harmony_call(harmony_form, header):
    reply = THOUGHT + PREAMBLE + harmony_call(ADD, header)
    assert read_in(harmony_form(tools=TOOLS), reply) == ("I will.", "Hm.", [ADD])


def test_channels_are_reasoning_and_text(harmony_form):
    form = harmony_form()
    assert read_in(form, f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}So.") == ("I will.\n\nSo.", "Hm.\n\nHm.", [])
    assert read_in(form, "<|channel|>final <|constrain|>json<|message|>{}") == ("{}", "", [])
    assert read_in(form, f"{THOUGHT}<|channel|>fin", "length") == ("", "Hm.", [])
    assert read_in(form, "No header.") == ("No header.", "", [])
    assert read_in(form, f"{THOUGHT}{FINAL}So. Hm.", stop="Hm") == ("So. ", "Hm.", [])


def test_a_message_that_is_no_call_of_a_tool_is_text(harmony_form):
    for message, finish_reason in ((harmony_call(("other", {})), "stop"), (harmony_call(ADD)[:-2], "length")):
        assert read_in(harmony_form(tools=TOOLS), THOUGHT + message, finish_reason) == (message, "Hm.", [])


def test_the_grammar_lets_each_kind_of_message_through(model, harmony_form):
    def written(form, wanted, structure=None):
        assert model.write(form, [wanted], random.Random(0), structure) == (wanted, "stop")
        return read_in(form, wanted)

    for header in CALL_HEADERS[:3]:
        call = harmony_call(GOOD_CALLS[0], header)
        assert written(harmony_form(tools=STRICT), THOUGHT + PREAMBLE + call) == ("I will.", "Hm.", GOOD_CALLS[:1])
        assert written(harmony_form(tools=STRICT, tool_choice="required"), call) == ("", "", GOOD_CALLS[:1])
    for choice in ("auto", "none"):
        assert written(harmony_form(tools=STRICT, tool_choice=choice), f"{THOUGHT}{FINAL}So.") == ("So.", "Hm.", [])
    for tools in (None, STRICT):
        assert written(harmony_form(True, tools=tools), f"{THOUGHT}{FINAL}7", {"json": DIGIT}) == ("7", "Hm.", [])


def test_whatever_is_read_as_a_harmony_call_was_constrained(model, harmony_form):
    draw, held_calls = random.Random(0), []
    for _ in range(40):
        call = harmony_call(draw.choice(BAD_CALLS + GOOD_CALLS[1:]), draw.choice(CALL_HEADERS))
        before = draw.choice(["", THOUGHT, PREAMBLE, f"{FINAL}So.{NEXT}", f"{THOUGHT}{FINAL}{NEXT}"])
        pieces = list(before + call) if draw.random() < 0.3 else [before, call]
        pieces = [FINAL, *NEXT, *call] if draw.random() < 0.2 else pieces  # An answer may spell out a call.
        choice = draw.choice(["auto", "auto", "required", "none"])
        form = harmony_form(tools=STRICT, tool_choice=choice)
        reply, finish_reason = model.write(form, pieces, draw)
        text, _, calls = read_in(form, reply, finish_reason)
        assert all(map(follows_its_schema, calls)), reply
        assert choice != "none" or not read_in(harmony_form(tools=STRICT), reply, finish_reason)[2], reply
        assert choice != "required" or finish_reason == "length" or (len(calls) == 1 and not text), reply
        held_calls += calls
    assert len(held_calls) >= 4


def test_a_harmony_turn_ends_at_a_call_and_not_at_the_end_of_a_message(tmp_path):
    """Each step of the script is one token, so a header that recurs has a token for each place."""
    specials = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>"]
    call = " to=functions.add<|channel|>commentary json<|message|>" + ADD_ARGUMENTS
    steps = [
        "[begin]",
        "<|channel|>analysis<|message|>Hm.",
        "<|end|>",
        "<|start|>",
        "assistant" + call,
        "<|call|>",
        "7",
    ]
    write_checkpoint(tmp_path, vocab_size=VOCAB + 16, max_position_embeddings=2048)
    hf = transformers.AutoTokenizer.from_pretrained(tmp_path)
    hf.add_tokens([transformers.AddedToken(each, special=True) for each in specials], True)
    hf.add_tokens([transformers.AddedToken(each, normalized=False) for each in steps[:-1] if each not in specials])
    hf.chat_template = HARMONY_TEMPLATE + "{{ '[begin]' if add_generation_prompt }}"
    hf.save_pretrained(tmp_path)
    ids = hf.convert_tokens_to_ids(steps)
    script_model(tmp_path, {token: [following] for token, following in itertools.pairwise(ids)} | {None: [EOS]})
    with LLM(tmp_path) as llm:
        (reply,) = llm.chat(QUESTION, SamplingParams(temperature=0), tools=TOOLS)[0].outputs
        assert (reply.text, reply.reasoning, calls_of(reply.tool_calls)) == ("", "Hm.", [ADD])
        assert (reply.token_ids, reply.finish_reason) == (ids[1:-1], "stop")
        (cut_off,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=3))[0].outputs
        assert (cut_off.text, cut_off.reasoning) == ("", "Hm.")
        with pytest.raises(ValueError, match="always reasons"):
            llm.generate({"messages": QUESTION, "reasoning_effort": "none"})


def test_a_continued_harmony_message_needs_no_header(harmony_form):
    form = harmony_form(messages=[*QUESTION, said("assistant", "It")], continue_final_message=True)
    assert form.channels is None and read_in(form, " is 5.") == (" is 5.", "", [])


@pytest.mark.parametrize(
    ("sign", "calls"),
    [
        (GEMMA, f'{GEMMA}call:add{{a:2,b:3}}<tool_call|>{GEMMA}call:say{{text:{QUOTE}1), "é"{QUOTE}}}<tool_call|>'),
        (GEMMA, f"{GEMMA}call:add{ADD_ARGUMENTS}{GEMMA}call:say{{ {QUOTE}text{QUOTE}: '1), \"é\"' }}"),
        (
            GLM,
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>b</arg_key>\n<arg_value>3"
            '</arg_value>\n</tool_call>\n<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>1), "é"</arg_value>\n',
        ),
        (
            GLM_4_7,
            "<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value><arg_key>b</arg_key><arg_value>3</arg_value>"
            '<tool_call>say<arg_key>text</arg_key><arg_value>1), "é"</arg_value></tool_call>',
        ),
        (
            MINIMAX,
            f'{MINIMAX}\n<invoke name="add">\n<parameter name="a">2</parameter>\n<parameter name="b">3\n</invoke>\n'
            '<invoke name="say">\n<parameter name="text">1), "é"</parameter>\n</invoke>\n</minimax:tool_call>',
        ),
        ("<TOOLCALL>", f"<TOOLCALL>{json.dumps([{'name': n, 'arguments': a} for n, a in (ADD, SAY)])}</TOOLCALL>"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_calls_as_each_family_writes_them(sign, calls):
    assert read(f"I will.\n{calls}", sign) == ("I will.", "", [ADD, SAY])


@pytest.mark.parametrize("sign", [GEMMA, GLM, GLM_4_7, MINIMAX])
def test_a_string_keeps_its_line_breaks_and_its_digits(model, sign):
    calls = [("say", {"text": text}) for text in ("\na\n", "12", "", "{a:1}")]
    form, wanted = form_of(sign, tool_choice="required"), syntax_in(sign).write(calls)
    assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    assert read_in(form, wanted)[2] == read(wanted, sign)[2] == calls


@pytest.mark.parametrize("text", ['"a"', "[a"])
def test_the_grammar_and_the_parser_agree_on_which_strings_are_bare(model, text):
    """The enforced schema lacks this format, and the given one has it."""
    tools = [tool("f", value={"type": "string", "format": "password"})]
    form = form_of(GLM, tools=tools, tool_choice=tools[0])
    wanted = syntax_in(GLM).write([("f", {"value": json.dumps(text)})])
    assert read_in(form, *model.write(form, [wanted], random.Random(0)))[2] == [("f", {"value": text})]


TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Tree"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 2, "maxItems": 3},
            ["a", 1],
            [["a"], [1] * 4, [2, 2]],
        ),
        ({"type": "array", "items": DIGIT, "maxItems": 1}, [], [[1, 1], [10]]),
        ({"type": ["string", "null"], "minLength": 2, "maxLength": 9}, "ab", ["a", "a" * 10, f"{QUOTE}ab", 3]),
        ({"type": "object", "properties": {"b": DIGIT, "A": DIGIT}, "required": ["b"]}, {"b": 1, "A": 2}, [{"A": 2}]),
        ({"$ref": "#/$defs/Tree"}, {"next": {"next": {}}}, [{"next": {"other": 1}}]),
        ({}, {"a": [None, True, -1.5, "b"]}, []),
    ],
    ids=["array", "short array", "string", "object", "recursion", "anything"],
)
def test_gemmas_nested_values_follow_their_schema(model, schema, good, bad):
    tools = [tool("f", value=schema)]
    parameters = tools[0]["function"]["parameters"]
    parameters["$defs"] = {"Tree": TREE}
    form = form_of(GEMMA, tools=tools, tool_choice=tools[0])
    for value in (good, *bad):
        wanted = syntax_in(GEMMA).write([("f", {"value": value})])
        reply, finish_reason = model.write(form, [wanted], random.Random(0))
        calls = read_in(form, reply, finish_reason)[2]
        assert (reply == wanted) == (value is good) == (calls == [("f", {"value": value})])
        for _, arguments in calls:
            jsonschema.validate(arguments, parameters)


def test_a_string_with_a_pattern_is_json_in_gemmas_calls(model):
    form, wanted = form_of(GEMMA, tools=STRICT), f'{GEMMA}call:trip{{code:"AB",days:1}}<tool_call|>'
    assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    assert read_in(form, wanted)[2] == [("trip", {"code": "AB", "days": 1})]


def test_gemmas_thought_channel_is_reasoning_and_left_out_by_default(prompt_of):
    source = template() + "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}"
    assert prompt_of(source, QUESTION).form.reasoning is None
    form = prompt_of(source, QUESTION, chat_template_kwargs={"enable_thinking": True}).form
    assert read_in(form, "<|channel>thought\nHm.\n<channel|>So.") == ("So.", "Hm.", [])


def test_glm_begins_its_reply_with_a_line_break(model, prompt_of):
    source = template() + "{# <arg_key> <think> #}"
    form = prompt_of(source, QUESTION, tools=TOOLS).form
    assert read_in(form, "\nSo.") == ("So.", "", [])
    form, wanted = form._replace(constrained=True), "\n<think>Hm.</think>\n7"
    assert model.write(form, [wanted], random.Random(0), {"json": DIGIT}) == (wanted, "stop")


def test_results_stay_results_where_only_a_stray_one_is_refused(prompt_of):
    source = template("m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool')")
    assert prompt_of(source, HISTORY).text.endswith("[tool]5@abcdefghi")
    assert prompt_of(source, [*QUESTION, HISTORY[-1]]).text.endswith("[user]<tool_response>\n5\n</tool_response>")


def test_text_beside_a_call_joins_the_reasoning_where_it_would_be_refused_or_misplaced(prompt_of):
    refusing = template("m.tool_calls and m.content and m.thinking", content="m.thinking or m.content")
    late_text = "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    misplacing = template(content="m.thinking if m.tool_calls else m.content") + late_text
    messages = [*QUESTION, said("assistant", "I will.", reasoning="Hm.", tool_calls=[PAST_CALL]), HISTORY[-1]]
    for source in (refusing, misplacing):
        text = prompt_of(source, messages).text
        assert "[assistant]Hm.\n\nI will.<tool_call>" in text and text.endswith("[tool]5@abcdefghi")


def test_a_developers_message_is_not_lost_after_a_system_message(prompt_of):
    source = template(content="m.content if loop.first or m.role not in ('system', 'developer')")
    assert prompt_of(source, [said("system", "a"), said("developer", "b"), said("user", "c")]).text == (
        "[system]a\n\nb[user]c"
    )


def test_a_default_is_text_for_a_template_that_takes_no_other(prompt_of):
    listing = "{% for t in tools %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    source = template(before=listing + "{{ '=' + p.default if p.enum }}{% endfor %}{% endfor %}")
    assert prompt_of(source, [said("user", "")], tools=[tool("f", a={"enum": [2], "default": 2})]).text == "f=2[user]"


def test_the_forced_rest_of_a_name_has_the_tokenizers_own_tokens():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"\x02": 0, "_": 1, "a": 2, "_a": 3, "</s>": 4}, [("_", "a")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[^a]?a+|[^a]+"), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    assert _Vocabulary(Tokenizer.from_json(backend.to_str(), 100), 5, [4])("_a") == [3]
