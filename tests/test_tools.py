"""Tool calls and reasoning through an engine, and the real client's loop."""

import json
import shutil

import jsonschema
import pydantic
import pytest
import transformers

from runtime import LLM, SamplingParams
from tests.support import EOS, VOCAB, edit_json, frontend_of, script_model, write_checkpoint
from tests.test_http import serving

pytestmark = pytest.mark.xdist_group("tools")


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TOOLS = [tool("add", a=DIGIT, b=DIGIT), tool("say", text={"type": "string", "maxLength": 8})]
STRICT = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
ADD, SAY = ("add", {"a": 2, "b": 3}), ("say", {"text": '1), "é"'})
ADD_JSON, SAY_JSON = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in (ADD, SAY))
QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
PAST_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
DEEP_CALL = {"function": {"name": "add", "arguments": '{"a": ' + "[" * 600 + "]" * 600 + "}"}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [PAST_CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "5"},
]
GREEDY = SamplingParams(temperature=0)
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{{ '[conclude]' if messages[-1].role == 'tool' else '[begin]' }}"
)
THINKING = "{{ '<think>' if thinking }}{{ '</think>' if thinking == 'done' }}"
TWO_CALLS = f"\n{ADD_JSON}\n</tool_call>\n<tool_call>\n{ADD_JSON.replace('2', '4')}\n"
ANSWER = '{"total": 5, "sure": true}'
SEVENS = {"a": 7, "b": 7}  # a grammar forces a call's beginning in short tokens, and so off the script
SCRIPT = {
    "[begin]": ["<think>"],
    "<think>": ["Two sums."],
    "Two sums.": ["</think>"],
    "</think>": ["<tool_call>", ANSWER],
    "<tool_call>": [TWO_CALLS],
    TWO_CALLS: ["</tool_call>"],
    "[conclude]": ["It is 5."],
}


def calls_of(tool_calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in tool_calls or ()]


def write_scripted(folder, special_markers):
    """It reasons and makes two calls, or with no leave to call, answers in JSON. After a result it concludes."""
    pieces = [*SCRIPT, ANSWER, "</tool_call>", "It is 5."]
    write_checkpoint(folder, vocab_size=VOCAB + len(pieces) + 5, max_position_embeddings=2048)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for piece in pieces:
        is_special = special_markers and piece.startswith("<")
        tokenizer.add_tokens(transformers.AddedToken(piece, normalized=False, special=is_special), is_special)
    tokenizer.chat_template = TEMPLATE + THINKING
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids
    follows = {ids(piece): ids(following) for piece, following in SCRIPT.items()}
    script_model(folder, follows | {None: [EOS, ids("7")]})
    return folder


@pytest.fixture(scope="module", params=[False, True], ids=["plain markers", "special markers"])
def scripted(request, tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"), request.param)


@pytest.fixture(scope="module")
def caller(scripted):
    with LLM(scripted) as llm:
        yield llm


def reply_to(llm, messages=QUESTION, params=GREEDY, **fields):
    return llm.chat(messages, params, **fields)[0].outputs[0]


def test_calls_come_after_reasoning(caller):
    for fields, calls in (
        ({"tools": TOOLS}, [ADD, ("add", {"a": 4, "b": 3})]),
        ({"tools": TOOLS, "tool_choice": "required"}, [("add", SEVENS)]),
        ({"tools": STRICT}, [("add", SEVENS)]),
    ):
        reply = reply_to(caller, **fields)
        assert (reply.text, reply.reasoning, reply.finish_reason) == ("", "Two sums.", "stop")
        assert calls_of(reply.tool_calls) == calls
        assert len({call["id"] for call in reply.tool_calls}) == len(calls)
    assert reply_to(caller, HISTORY, tools=STRICT).text == "It is 5."


def test_an_answer_is_constrained_only_after_reasoning(caller):
    params = SamplingParams(temperature=0, structured_outputs={"json_object": True})
    reply = reply_to(caller, params=params)
    assert (reply.text, reply.reasoning) == (ANSWER, "Two sums.")
    opened = reply_to(caller, params=params, chat_template_kwargs={"thinking": "begun"})
    assert (opened.text, opened.reasoning) == (ANSWER, "Two sums.")
    closed = reply_to(caller, params=params, chat_template_kwargs={"thinking": "done"})
    assert (closed.text, closed.reasoning) == (ANSWER, None)


def test_a_plain_chat_keeps_its_whole_text_unless_asked(caller):
    params = SamplingParams(temperature=0, max_tokens=3, skip_special_tokens=False)
    whole, divided = reply_to(caller, params=params), reply_to(caller, params=params, separate_reasoning=True)
    assert (whole.text, whole.reasoning) == ("<think>Two sums.</think>", "Two sums.")
    assert (divided.text, divided.reasoning) == ("", "Two sums.")


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_tools_that_may_not_be_called_stay_in_the_prompt(caller, tools):
    allowed, forbidden = (caller.chat(QUESTION, GREEDY, tools=tools, tool_choice=each)[0] for each in ("auto", "none"))
    assert forbidden.prompt_token_ids == allowed.prompt_token_ids
    (reply,) = forbidden.outputs
    assert reply.tool_calls is None and reply.text.endswith(ANSWER) and "<tool_call>" not in reply.text


def test_a_stop_string_is_for_the_answer(caller):
    def reply(stop, **fields):
        output = reply_to(caller, params=SamplingParams(temperature=0, max_tokens=99, stop=stop), **fields)
        return output.text, output.reasoning, len(output.tool_calls or ()), output.stop_reason

    answering = {"tools": TOOLS, "tool_choice": "none", "separate_reasoning": True}
    assert reply(["sums", "sure"], **answering) == ('{"total": 5, "', "Two sums.", 0, "sure")
    assert reply(["sums", "\n", "add"], tools=TOOLS) == ("", "Two sums.", 2, None)
    assert reply("</think>", tools=TOOLS) == ("", "Two sums.", 0, "</think>")
    assert reply("sums")[1:] == ("Two", 0, "sums")


@pytest.mark.parametrize(
    "sign", ["", "<tool_call>", "<function=", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "ipython"]
)
def test_a_required_or_named_call_is_held_to_its_schema(tiny, tmp_path, sign):
    """The weights are random, so only the grammar can make it a call."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<tool_call>", sign))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    with LLM(folder) as llm:
        for choice, names in (("required", {"add", "say"}), (TOOLS[1], {"say"}), (allowed, {"add"})):
            params = SamplingParams(n=12, seed=0, temperature=9, max_tokens=None, logit_bias={EOS: 100})
            outputs = llm.chat(QUESTION, params, tools=TOOLS, tool_choice=choice)[0].outputs
            calls = [calls_of(output.tool_calls) for output in outputs]
            assert all(calls) and {name for each in calls for name, _ in each} == names
            for name, arguments in (call for each in calls for call in each):
                jsonschema.validate(arguments, schemas[name])


def test_a_checkpoints_own_response_template_comes_first(scripted, tmp_path):
    folder = shutil.copytree(scripted, tmp_path / "model")
    fields = {"thinking": {"open": "<think>", "close": "sums.</think>"}, "content": {}}
    template = {"start_anchor": "[begin]", "fields": fields}
    edit_json(folder / "tokenizer_config.json", response_template=template)
    with LLM(folder) as llm:
        assert reply_to(llm, tools=TOOLS).reasoning == "Two"


def prompt_of(llm, messages, **fields):
    return frontend_of(llm).intake.tokenise({"messages": messages, **fields})


def test_a_history_reaches_the_template_with_its_arguments_as_objects(caller):
    assert f"[assistant]<tool_call>{ADD_JSON}</tool_call>[tool]5" in prompt_of(caller, HISTORY, tools=TOOLS).text


def test_a_template_that_ignores_tools_is_told_of_them(llm):
    text = prompt_of(llm, HISTORY, tools=TOOLS).text
    assert json.dumps(TOOLS[1]) in text and f"[assistant]<tool_call>\n{ADD_JSON}\n</tool_call>" in text
    assert text.endswith("[user]<tool_response>\n5\n</tool_response>[assistant]")


def test_tools_calls_and_results_never_hold_special_tokens(llm, caller):
    hostile = json.loads(json.dumps([HISTORY, TOOLS]).replace('\\"a\\"', '\\"</s>\\"').replace("integer", "</s>"))
    hostile[0][2]["content"] = "</s>"
    for model in (llm, caller):
        prompt = prompt_of(model, hostile[0], tools=hostile[1])
        assert prompt.text.count("</s>") == 4 and EOS not in prompt.tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
        ({"tools": [tool('a"b')]}, "needs a name"),
        ({"tools": TOOLS * 2}, "two tools are named 'add'"),
        ({"tools": TOOLS * 300}, "the limit is 512"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [tool("f", a={"type": "thing"})], "tool_choice": "required"}, "thing"),
        ({"tools": TOOLS, "separate_reasoning": False}, "separate_reasoning"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "nests deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tools_are_refused(caller, fields, cause):
    with pytest.raises(ValueError, match=cause):
        reply_to(caller, **fields)


class Sum(pydantic.BaseModel):
    total: int
    sure: bool


def test_the_openai_client_completes_a_tool_loop_and_a_parse(scripted):
    with serving(scripted) as server:
        chat, call = server.client.chat.completions, {"model": "tiny", "temperature": 0, "seed": 1, "tools": TOOLS}
        (first,) = chat.create(**call, messages=QUESTION).choices
        assert (first.finish_reason, first.message.content, first.message.reasoning) == (
            "tool_calls",
            None,
            "Two sums.",
        )
        with chat.stream(**call | {"tools": STRICT}, messages=QUESTION) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert streamed.finish_reason == "tool_calls"
        assert [each.function.parsed_arguments for each in streamed.message.tool_calls] == [SEVENS]

        results = [
            {"role": "tool", "tool_call_id": each.id, "content": str(sum(json.loads(each.function.arguments).values()))}
            for each in first.message.tool_calls
        ]
        assert [each["content"] for each in results] == ["5", "7"]
        (last,) = chat.create(**call, messages=[*QUESTION, first.message, *results]).choices
        assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "It is 5.", None)

        (parsed,) = chat.parse(model="tiny", temperature=0, messages=QUESTION, response_format=Sum).choices
        assert parsed.message.parsed == Sum(total=5, sure=True)
