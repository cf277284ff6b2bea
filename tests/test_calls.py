"""Tool calls below the engine: how each family's replies are read, and that the grammar holds all that is read."""

import json
import random
import shutil

import jsonschema
import numpy as np
import pytest
import transformers

from runtime import SamplingParams
from runtime.api.text.reply_form import Reasoning, ReplyForm
from runtime.api.text.reply_parser import ReplyParser
from runtime.api.text.stops import StopFilter
from runtime.api.text.structured.compiler import Compiler
from runtime.api.text.structured.grammars import call_checker
from runtime.api.text.structured.specs import spec_for
from runtime.api.text.tokenizer import Tokenizer
from runtime.api.text.tools.parameters import schema_of
from runtime.api.text.tools.parser import syntax_of_field
from runtime.api.text.tools.syntaxes import BY_TEMPLATE_MARKER, Syntax, syntax_in
from runtime.api.text.tools.toolset import toolset_of
from runtime.model.loading.describe import load_config
from runtime.sequences.constraints import Output
from tests.support import EOS
from tests.test_tools import ADD, ADD_JSON, DIGIT, SAY, SAY_JSON, TOOLS, calls_of, tool

pytestmark = pytest.mark.xdist_group("tools")

HERMES, XML, LLAMA, OLMO = "<tool_call>", "<function=", "ipython", "<function_calls>"
GRANITE, PHI, MISTRAL = "<|tool_call|>", "<|tool|>", "[ARGS]"
ADD_ARGUMENTS, SAY_ARGUMENTS = json.dumps(ADD[1]), json.dumps(SAY[1])
ADD_LLAMA, SAY_LLAMA = (each.replace("arguments", "parameters") for each in (ADD_JSON, SAY_JSON))
ADD_XML = "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>"
SAY_XML = '<function=say>\n<parameter=text>\n1), "é"\n</parameter>\n</function>'
BOTH = f"[{ADD_JSON}, {SAY_JSON}]"


def form_of(sign, reasoning=Reasoning.MAY_BEGIN, constrained=False, tools=TOOLS, **choices):
    syntax = sign if isinstance(sign, Syntax) else syntax_in(sign)
    toolset = toolset_of({"tools": tools, **choices})
    return ReplyForm(reasoning, toolset=toolset, syntax=syntax, whole_text=False, constrained=constrained)


def read_in(form, reply, finish_reason="stop", stop=None):
    """The text, the reasoning and the calls, which must not depend on how the reply is cut."""
    draw, readings = random.Random(0), []
    are_calls = call_checker(form) if form.answers_or_calls else None
    for cuts in ([], range(len(reply)), sorted(draw.choices(range(len(reply) + 1), k=5))):
        parser, parts = ReplyParser(form, (), str, stop and StopFilter([stop], False), are_calls), []
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            parser.read(reply[start:end], finish_reason if end is None else None)
            parts.append(parser.parts(only_new=True))
        text, thought = "".join(each.text for each in parts), "".join(each.reasoning or "" for each in parts)
        readings.append((text, thought, [call for each in parts for call in calls_of(each.tool_calls)]))
    assert all(each == readings[0] for each in readings), (reply, readings)
    return readings[0]


def read(reply, sign=HERMES, finish_reason="stop", stop=None, **settings):
    return read_in(form_of(sign, **settings), reply, finish_reason, stop)


@pytest.mark.parametrize(
    ("sign", "calls"),
    [
        (HERMES, f"<tool_call>\n{ADD_JSON}\n</tool_call>\n<tool_call>\n{SAY_JSON}\n</tool_call>"),
        (HERMES, f"<tool_call>{BOTH}</tool_call>"),
        (HERMES, f"<tool_call>\n{ADD_JSON}\n<tool_call>\n{SAY_JSON}\n</tool_call>"),
        (XML, f"<tool_call>\n{ADD_XML}\n<tool_call>\n{SAY_XML}"),
        (XML, f"{ADD_XML}\n{SAY_XML}".replace("\n</parameter>\n</function>", "\n</function>")),
        (LLAMA, f"<function=add>{ADD_ARGUMENTS}<function=say>{SAY_ARGUMENTS}"),
        (HERMES, f"<tool_call>\n{ADD_JSON}\n{SAY_LLAMA}\n</tool_call>"),
        (HERMES, f"<tool_call>{dict(arguments=ADD[1], name='add')}</tool_call><tool_call>{SAY_JSON}"),  # noqa: C408
        (XML, f"<tool_call>\n{ADD_XML}\n</tool_call>\n<tool_call>\n{SAY_XML}\n</tool_call>"),
        (XML, f"{ADD_XML}\n</tool_call>\n{SAY_XML}"),
        (XML, f"<tool_call>\n{ADD_XML}\n{SAY_XML}\n</tool_call>"),
        (XML, f"<tool_call>\n{ADD_XML}\n</tool_call><tool_call>{SAY_JSON}</tool_call>".replace("\n</parameter>", "")),
        ("[TOOL_CALLS]", f'[TOOL_CALLS] [{ADD_JSON[:-1]}, "id": "a1b2c3d4e"}}, {SAY_JSON}]'),
        (MISTRAL, f"[TOOL_CALLS]add[ARGS]{ADD_ARGUMENTS}[TOOL_CALLS]say[ARGS]{SAY_ARGUMENTS}"),
        (MISTRAL, f"[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{ADD_ARGUMENTS}[TOOL_CALLS]say{SAY_ARGUMENTS}"),
        (GRANITE, f"<|tool_call|>{BOTH}"),
        (GRANITE, f"<tool_call>{BOTH}"),
        (GRANITE, json.dumps(json.loads(BOTH), indent=4)),
        (PHI, f"functools{BOTH}"),
        (PHI, f"<|tool_call|>{BOTH}<|/tool_call|>"),
        (PHI, f"<|tool_call|>{BOTH}"),
        (OLMO, f"<function_calls>add(a=2, b=3)\nsay(text={json.dumps(SAY[1]['text'])})</function_calls>"),
        (OLMO, f"<function_calls>[add(a = 2, b = 3,), say(text={SAY[1]['text']!r})]</function_calls>"),
        (LLAMA, f"{ADD_LLAMA}; {SAY_LLAMA}"),
        (LLAMA, f'<|python_tag|>{ADD_LLAMA};{{"type": "function", {SAY_LLAMA[1:]};'),
        (LLAMA, f'{{"type":"function","function":{ADD_LLAMA}}}\n{{\n  {SAY_JSON[1:]}'),
        (LLAMA, f"<function=add>{ADD_ARGUMENTS}</function><|python_tag|>say.call(text={SAY[1]['text']!r})"),
        (LLAMA, f"[add(a=2, b=3), say(text={SAY[1]['text']!r})]"),
    ],
    ids=lambda value: value if value in BY_TEMPLATE_MARKER else "",
)
def test_each_way_of_writing_calls(sign, calls):
    assert read(f"<think>\nHm.\n</think>\n\nI will.\n{calls}", sign) == ("I will.", "Hm.", [ADD, SAY])
    assert read(calls, sign, parallel_tool_calls=False) == ("", "", [ADD])


@pytest.mark.parametrize("sign", BY_TEMPLATE_MARKER)
def test_prose_is_no_call(sign):
    for prose in (" No call. \n", "f(x)\n[g(y=1)]\n", '{"name": "Ann", "age": 3}', "a < b, <think> and [TOOL"):
        assert read(prose, sign) == (prose, "", [])


@pytest.mark.parametrize(
    "body",
    ["{", "[]", "3", '{"name": "other"}', '{"name": "add", "arguments": 3}', '{"name": "add", "arguments": {"a": NaN}}',
     '{"name": "say", "arguments": {"text": "\\ud800"}}', "[" * 2000, "[" * 2000 + "]" * 2000, '{"name": "add}\n'],
    ids=lambda body: body[:40],
)  # fmt: skip
def test_a_call_that_cannot_be_parsed_is_text_and_spoils_no_other(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read(f"{bad}<tool_call>{ADD_JSON}</tool_call>") == (bad, "", [ADD])


@pytest.mark.parametrize("sign", BY_TEMPLATE_MARKER)
def test_an_argument_may_quote_the_markers(sign):
    quoting = ("say", {"text": f'a "</tool_call>" \\ [TOOL_CALLS] </parameter>. {ADD_JSON}\n</function>'})
    assert read('A 5" nail.' + syntax_in(sign).write([quoting, ADD]), sign) == ('A 5" nail.', "", [quoting, ADD])


@pytest.mark.parametrize(
    ("sign", "reply"),
    [
        (OLMO, "add(a, b) is a function.\nsay()\nadd()"),
        (OLMO, '<function_calls>say("x")</function_calls>'),
        (XML, "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3"),
        (XML, "<tool_call>\n<function=add>\n2, 3\n</function>\n</tool_call>"),
        (XML, "<function=say>\n<parameter=text>\nNever write <function=add></function>, as"),
        (HERMES, '<tool_call>{"name": "add", "a": 2, "b": 3}</tool_call>'),
        (
            LLAMA,
            json.dumps({"type": "function", "function": {"name": "add", "description": "Sums.", "parameters": {}}}),
        ),
    ],
)
def test_no_part_of_a_call_is_passed_over(sign, reply):
    assert read(reply, sign) == (reply, "", [])


DEFINITIONS = {"Place": {"type": "object", "properties": {"floor": DIGIT}}, "Code": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Place"}, '{"floor": 3}', {"floor": 3}),
        ({"allOf": [{"$ref": "#/$defs/Place"}]}, "{'floor': '3'}", {"floor": 3}),
        ({"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Code"}, "123", "123"),
        ({"$ref": "#/properties/value"}, "[1]", [1]),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"const": True}, "True", True),
        ({"type": "string"}, ' "true"\n', ' "true"\n'),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "1.5", 1.5),
        ({"type": "array", "items": {"type": "boolean"}}, '[true, False, "true"]', [True, False, True]),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({}, "1, 2", "1, 2"),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": DIGIT}]}, "[draft", "[draft"),
    ],
    ids=str,
)
def test_an_argument_has_its_schemas_type(schema, text, value):
    tools = [tool("f", value=schema)]
    tools[0]["function"]["parameters"]["$defs"] = DEFINITIONS
    (call,) = read(f"<function=f>\n<parameter=value>\n{text}\n</parameter>\n</function>", XML, tools=tools)[2]
    assert repr(call) == repr(("f", {"value": value}))


@pytest.mark.parametrize(
    ("parameters", "arguments", "is_valid"),
    [
        ({"type": "object", "properties": {}, "title": "Now", "required": []}, {"a": 1}, False),
        ({"type": "object", "properties": {}, "additionalProperties": True}, {"a": 1}, True),
        ({"type": "object", "properties": {"a": {"type": "object", "properties": {}}}}, {"a": {"b": 1}}, True),
    ],
)
def test_a_function_that_lists_no_parameters_takes_none(parameters, arguments, is_valid):
    assert jsonschema.Draft202012Validator(schema_of({"parameters": parameters})).is_valid(arguments) == is_valid


def test_a_number_in_quotes_is_a_number_where_the_schema_asks_for_one():
    reply = '{"name": "add", "parameters": {"a": "2", "b": "3"}}; {"name": "say", "parameters": {"text": "2"}}'
    assert read(reply, LLAMA)[2] == [ADD, ("say", {"text": "2"})]


def test_a_checkpoints_response_template_reads_a_format_that_the_table_lacks():
    named = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<call (?P<name>\w+)>", "close": "</call>", "content": "json", "transform": named}
    reply = f'So.<call add>{ADD_ARGUMENTS}</call><call say>{{"text": "</call>"}}</call>'
    assert read(reply, syntax_of_field(field, None)) == ("So.", "", [ADD, ("say", {"text": "</call>"})])
    assert syntax_of_field({"open": HERMES, "close": "</tool_call>", "content": "json"}, None) == syntax_in(HERMES)


def test_an_answer_keeps_its_own_spaces_after_reasoning():
    assert read("<think>Hm.</think>\n\n \nyes ") == (" \nyes ", "Hm.", [])


def test_replies_that_end_early():
    unclosed = f"<tool_call>{ADD_JSON}"
    assert read(unclosed) == ("", "", [ADD])
    assert read(unclosed, finish_reason="length") == (unclosed, "", [])
    assert read(f"{unclosed}</tool_call>", finish_reason="length") == ("", "", [ADD])
    assert read(f"{ADD_LLAMA}; {SAY_LLAMA[:20]}", LLAMA, "length") == (SAY_LLAMA[:20], "", [ADD])
    assert read(f"[TOOL_CALLS]{BOTH[:-9]}", "[TOOL_CALLS]", "length") == (" " + SAY_JSON[:-8], "", [ADD])
    assert read("<think>Hm", finish_reason="length") == ("", "Hm", [])


def test_a_call_in_reasoning_is_made_only_if_the_reply_ends_with_it():
    thought = f"I could write <tool_call>{ADD_JSON}</tool_call>"
    assert read(f"{thought}</think>5", reasoning=Reasoning.UNDER_WAY) == ("5", thought, [])
    assert read(thought, reasoning=Reasoning.UNDER_WAY) == ("", "I could write", [ADD])
    assert read(thought, reasoning=Reasoning.UNDER_WAY, finish_reason="length") == ("", thought, [])
    thought = "Not <function=say>\n<parameter=text>"
    assert read(f"<think>{thought}</think>{SAY_XML}", XML) == ("", thought, [SAY])


def test_a_stop_string_is_found_only_in_the_text():
    call = f"<tool_call>\n{ADD_JSON}\n</tool_call>"
    assert read("<think>a\nb</think>\n\nc\nd", stop="\n") == ("c", "a\nb", [])
    assert read(f"{call}\nSo, add{call}", stop="add") == ("So, ", "", [ADD])


MARKERS = "<think>", "</think>", HERMES, "</tool_call>", GRANITE, "<|python_tag|>", "[TOOL_CALLS]", MISTRAL, OLMO
MARKERS += "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call>", "<tool_call|>", '<|"|>'
MARKERS += "<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"
TRIP = {
    "type": "object",
    "properties": {
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 40},
        "days": DIGIT,
        "unit": {"enum": ["km", "mi"]},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}$"}, DIGIT]},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["days"],
    "additionalProperties": DIGIT,
    "$defs": {"Place": {"type": "object", "properties": {"floor": DIGIT}, "additionalProperties": False}},
}
SCHEMAS = {"trip": TRIP, "trip_to": {"type": "object", "properties": {}, "additionalProperties": False}}
STRICT = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]
GOOD_CALLS = [
    ("trip", {"note": 'a "b"\n<c>', "days": 3, "unit": "mi", "code": 7, "place": {"floor": 1}, "more": 2}),
    ("trip", {"days": 0}),
    ("trip_to", {}),
]
BAD_CALLS = [("trip", {"days": "three"}), ("trip", {"note": "", "days": 1, "unit": 2}), ("trip_to", {"days": 1})]
BAD_CALLS += [("trip", {"note": "</parameter></function>", "days": 10})]


class Model:
    """Writes the text that it wants, as far as a grammar lets it, and chooses at random where that refuses."""

    def __init__(self, folder):
        self._tokenizer = Tokenizer.load(load_config(str(folder)))
        self._compiler = Compiler(lambda: self._tokenizer)
        self._closers = [*self._tokenizer.encode('"}])<\n', add_special_tokens=False), EOS]

    def write(self, form, wanted, draw, structure=None):
        params = SamplingParams(structured_outputs=structure)
        spec = spec_for(params, form, self._tokenizer, len(self._tokenizer.vocabulary()), [EOS])
        constraint, tokens = self._compiler.constraint(spec), []
        wishes = [token for piece in wanted for token in self._tokenizer.encode(piece, add_special_tokens=False)]
        while len(tokens) < 500:
            mask = constraint.mask(Output(tokens, 0, len(tokens), len(tokens)))
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
            token = wishes.pop(0) if wishes else EOS
            if token not in allowed:
                token = draw.choice([each for each in self._closers if each in allowed] or allowed)
            if token == EOS:
                return self._tokenizer.decode(tokens), "stop"
            tokens.append(token)
        return self._tokenizer.decode(tokens), "length"


@pytest.fixture(scope="module", params=[False, True], ids=["plain markers", "special markers"])
def model(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("markers") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([transformers.AddedToken(each, special=request.param) for each in MARKERS], request.param)
    tokenizer.save_pretrained(folder)
    return Model(folder)


def written(format, calls, syntax):
    return syntax._replace(formats=(format,)).write(calls).replace("[CALL_ID]ID", "[CALL_ID]a1b2c3d4e")


def follows_its_schema(call):
    return jsonschema.Draft202012Validator(SCHEMAS[call[0]]).is_valid(call[1])


@pytest.mark.parametrize("sign", BY_TEMPLATE_MARKER)
def test_the_grammar_lets_every_format_through(model, sign):
    syntax = syntax_in(sign)
    for format in (each for each in syntax.formats if not each.parse_only):
        calls = written(format, GOOD_CALLS, syntax)
        for settings, structure in (
            ({}, None),
            ({"tool_choice": "required"}, None),
            ({"constrained": True}, {"json_object": True}),
        ):
            form, wanted = form_of(sign, tools=STRICT, **settings), f"<think>Hm.</think>\n\n{calls}"
            assert model.write(form, [wanted], random.Random(0), structure) == (wanted, "stop")
            assert read_in(form, wanted) == ("", "Hm.", GOOD_CALLS)


def untidy_reply(syntax, draw):
    """Pieces of a reply with calls that break their schemas. A marker that spans pieces is spelled out."""
    calls = [written(draw.choice(syntax.formats), [draw.choice(BAD_CALLS + GOOD_CALLS[1:])], syntax) for _ in range(2)]
    calls[0] = draw.choice([calls[0], calls[0].replace('": ', '":'), calls[0].replace("{", "{\n  ")])
    before = draw.choice(
        ["", "", "So: ", " <think>", "<think>a</think>", f"<think>{calls[1]}</think>", "[", '{"name": "']
    )
    pieces = [before, calls[0], draw.choice(["", "\n", "; ", "</think>"]), calls[1]]
    return list("".join(pieces)) if draw.random() < 0.3 else pieces


@pytest.mark.parametrize("sign", BY_TEMPLATE_MARKER)
def test_whatever_is_read_as_a_call_was_constrained(model, sign):
    draw, syntax = random.Random(sign), syntax_in(sign)
    free_calls, held_calls = [], []
    for _ in range(20):
        wanted = untidy_reply(syntax, draw)
        free_calls += read("".join(wanted), sign, tools=STRICT)[2]
        structure = draw.choice([None, None, None, {"json_object": True}, {"regex": "(?s).*"}])
        choice = draw.choice(["auto", "auto", "auto", "required"])
        form = form_of(sign, tools=STRICT, constrained=bool(structure), tool_choice=choice)
        reply, finish_reason = model.write(form, wanted, draw, structure)
        text, _, calls = read_in(form, reply, finish_reason)
        assert all(map(follows_its_schema, calls)), reply
        if choice == "required" and finish_reason == "stop":
            assert calls and not text, reply
        held_calls += calls
    assert len(held_calls) >= 4 and not all(map(follows_its_schema, free_calls))


@pytest.mark.parametrize("sign", BY_TEMPLATE_MARKER)
def test_no_call_can_be_written_when_none_may_be(model, sign):
    draw, syntax = random.Random(0), syntax_in(sign)
    form = form_of(sign, tools=STRICT, tool_choice="none")
    for format in (each for each in syntax.formats if not (each.keyed and each.before == "[")):  # as code may be
        wanted = written(format, GOOD_CALLS[1:2], syntax)
        assert read(wanted, sign, tools=STRICT)[2]
        reply, _ = model.write(form, [wanted], draw)
        assert not read(reply, sign, tools=STRICT)[2], reply
    assert model.write(form, ['So [a] {"name": "trip"}'], draw)[0] == 'So [a] {"name": "trip"}'


def test_a_reply_that_may_not_call_cannot_begin_to_spell_a_marker(model):
    form = form_of(HERMES, reasoning=None, tool_choice="none")
    assert not model.write(form, ["<b>"], random.Random(0))[0].startswith("<")
    assert model.write(form._replace(added_tokens={HERMES}), ["<b>"], random.Random(0))[0] == "<b>"


def test_a_reply_that_may_not_call_ends_where_a_free_one_can(model):
    form = form_of(HERMES, tool_choice="none")
    for wanted in ("<think>Hm", "<think>Hm.</think>So.<s>"):  # A request may have any special token among its stops.
        assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    reply, _ = model.write(form, [f"<think>Hm.</think>So.<s>{HERMES}"], random.Random(0))
    assert HERMES not in reply


def test_prose_that_begins_as_a_call_does_is_free(model):
    prose = '[a](b) {"name": "Ann", "to": [{"name": "trips"}]}'
    for sign in (LLAMA, GRANITE):
        assert model.write(form_of(sign, tools=STRICT), [prose], random.Random(0)) == (prose, "stop")


def test_a_json_answer_may_begin_as_llamas_calls_do(model):
    for answer in ('{"total": 5}', '{"name": "Ann"}', '{"name": "trip", "parameters": {"days": "three"}}'):
        form = form_of(LLAMA, tools=STRICT, constrained=True)
        assert model.write(form, [answer], random.Random(0), {"json_object": True}) == (answer, "stop")
        assert read_in(form, answer) == (answer, "", [])


def test_a_string_with_a_pattern_is_held_between_quotes_in_xml(model):
    form = form_of(XML, tools=STRICT)
    wanted = syntax_in(XML).write([("trip", {"days": 1, "code": '"AB"'})])
    assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    assert read_in(form, wanted)[2] == [("trip", {"days": 1, "code": "AB"})]


@pytest.mark.parametrize(
    ("schema", "values"),
    [({"enum": ["auto", 1, None]}, ["auto", 1, None]), ({"description": "Anything."}, ["Oslo", 2, {"a": [1]}])],
    ids=["mixed enum", "no type"],
)
def test_a_string_among_other_types_needs_no_quotes_in_xml(model, schema, values):
    form = form_of(XML, tools=[tool("f", value=schema)], tool_choice="required")
    calls = [("f", {"value": value}) for value in values]
    wanted = syntax_in(XML).write(calls)
    assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    assert read_in(form, wanted)[2] == calls


def test_a_string_that_would_be_read_as_an_unlisted_number_cannot_be_written_bare(model):
    form = form_of(XML, tools=[tool("f", value={"anyOf": [{"enum": [1]}, {"type": "string"}]})], tool_choice="required")
    reply = model.write(form, [syntax_in(XML).write([("f", {"value": 3})])], random.Random(0))
    (_, arguments), *_ = read_in(form, *reply)[2]
    assert arguments["value"] == 1 or isinstance(arguments["value"], str)


@pytest.mark.parametrize("sign", [HERMES, LLAMA])
def test_a_separator_forces_no_further_call(model, sign):
    form, syntax = form_of(sign, tools=STRICT), syntax_in(sign)
    wanted = syntax.write(GOOD_CALLS[1:2]) + syntax.between
    assert model.write(form, [wanted], random.Random(0)) == (wanted, "stop")
    assert read_in(form, wanted) == ("", "", GOOD_CALLS[1:2])


def test_llama_may_write_a_held_call_in_openais_shape(model):
    form = form_of(LLAMA, tools=STRICT)
    wanted = json.dumps({"type": "function", "function": {"name": "trip", "arguments": {"days": 0}}})
    assert read_in(form, *model.write(form, [wanted], random.Random(0))) == ("", "", GOOD_CALLS[1:2])


def test_xml_cannot_hold_a_rule_about_several_keys():
    either = {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    assert syntax_in(XML).constrainable([either]) is None
    assert not any(each.keyed for each in syntax_in(LLAMA).constrainable([either]).formats)
