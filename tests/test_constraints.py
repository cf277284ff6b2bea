"""Constrained output has its form, and the same tokens in every mode."""

import asyncio
import json
import random
import re
import shutil
import threading

import jsonschema
import pytest

from runtime import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from runtime.api.text.structured import compiler
from runtime.api.text.structured.compiler import Compiler
from runtime.api.text.structured.depth import MAX_PARTS
from runtime.model.sampling.params import MAX_CONSTRAINT_LENGTH
from runtime.sequences.constraints import Output
from tests.support import (
    EOS,
    RECORD,
    SMOL,
    assert_same_results,
    constrained_workload,
    edit_json,
    engine_of,
    frontend_of,
)
from tests.test_layouts import PP, TIGHT, TP
from tests.test_pipeline import write_adapter

DRAFTS = {"draft_model": True, "num_speculative_tokens": 3}
ADAPTER = {"adapter": True, "drop_ratio": 0}
MODES = {
    "preemption": TIGHT,
    "lookup": TIGHT | DRAFTS | {"draft_model": "ngram"},
    "draft": TIGHT | DRAFTS,
    "pool": TIGHT | DRAFTS | {"draft_workers": 1, "target_workers": 2},
    "stages": TIGHT | PP,
    "stages with drafts": TIGHT | PP | DRAFTS,
    "speculative stages": TIGHT | ADAPTER | {"pipeline_parallel_size": 3},
    "shards with drafts": TIGHT | TP | DRAFTS,
    "replicas": TIGHT | {"data_parallel_size": 2},
}


def sampled(llm, count=8, prompt="a", **params):
    return llm.generate(prompt, SamplingParams(**{"n": count, "seed": 1} | params))[0].outputs


def texts_of(llm, **structure):
    outputs = sampled(llm, structured_outputs=StructuredOutputsParams(**structure))
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.fixture(scope="module")
def token_by_token(tiny):
    """One request at a time, and a budget that leaves no room for a forced token."""
    with LLM(tiny, max_num_seqs=1, max_num_batched_tokens=1, enable_prefix_caching=False) as llm:
        results = llm.generate(*constrained_workload())
        assert not llm.stats()["draft_tokens"]
    return results


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, dtype="float32", kv_cache_tokens=2048) as llm:
        yield llm


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_the_same_tokens(tiny, tiny_draft, token_by_token, tmp_path, mode):
    files = {"draft_model": tiny_draft, "adapter": write_adapter(tmp_path, tiny, 3)}
    with LLM(tiny, **{name: files[name] if value is True else value for name, value in MODES[mode].items()}) as llm:
        assert_same_results(llm.generate(*constrained_workload()), token_by_token)
        stats = llm.stats()
    assert stats["accepted_tokens"] and (stats["preemptions"] or mode == "pool")


def test_planning_ahead_gives_the_same_tokens(tiny, token_by_token):
    with LLM(tiny, **TIGHT) as llm:
        engine_of(llm).overlap = True
        assert_same_results(llm.generate(*constrained_workload()), token_by_token)
        assert llm.stats()["accepted_tokens"]


@pytest.mark.parametrize("overlap", [False, True])
def test_forced_tokens_need_no_steps_of_their_own(tiny, overlap):
    with LLM(tiny) as llm:
        engine_of(llm).overlap, steps = overlap, 0
        llm.add_request("a", "a", SamplingParams(structured_outputs={"regex": "[ab]x{30}[ab]y{30}"}))
        while llm.has_unfinished_requests():
            steps, _ = steps + 1, llm.step()
        assert steps <= 8 and llm.stats()["generated_tokens"] == 63


def test_each_kind_has_its_form(llm):
    for text in texts_of(llm, json=RECORD):
        jsonschema.validate(json.loads(text), RECORD | {"additionalProperties": False})
    assert set(texts_of(llm, choice=["né", 'a"b', "</s>"])) == {"né", 'a"b', "</s>"}
    assert all(re.fullmatch(r"[0-9]{2}/[à-é]\.", text) for text in texts_of(llm, regex=r"[0-9]{2}/[à-é]\."))
    assert set(texts_of(llm, grammar='start: "x" ("y" | "z")')) == {"xy", "xz"}
    assert set(texts_of(llm, grammar='root ::= "x" [yz]')) == {"xy", "xz"}
    closing_soon = {frontend_of(llm).intake.tokenizer.encode(text, False)[0]: 20 for text in '}"'}
    for output in sampled(llm, structured_outputs={"json_object": True}, logit_bias=closing_soon):
        assert isinstance(json.loads(output.text), dict)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "allOf": [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]},
        {"$defs": {"n": {"type": "object", "properties": {"next": {"$ref": "#/$defs/n"}}}}, "$ref": "#/$defs/n"},
        {"type": "object", "properties": {"properties": {"const": {"properties": {}}}}, "required": ["properties"]},
        {"type": "object", "properties": {"a": {"const": 1}}, "required": ["b"]},
    ],
    ids=["combined", "recursive", "keywords as names", "an unlisted key"],
)
def test_closing_objects_contradicts_no_schema(llm, schema):
    closing_soon = {frontend_of(llm).intake.tokenizer.encode(text, False)[0]: 20 for text in '}"'}
    for output in sampled(llm, structured_outputs={"json": schema}, logit_bias=closing_soon):
        jsonschema.validate(json.loads(output.text), schema)


def test_a_bound_that_doubles_would_round_is_kept(llm):
    schema = {"type": "integer", "minimum": 2**53 - 1, "maximum": 2**63 - 1, "description": "?" * 5000}
    assert set(map(int, texts_of(llm, json=schema))) == {2**53 - 1, 2**53}


def test_a_real_tokenizer_and_model(smol):
    outputs = sampled(smol, 4, "Zoë, 31, likes red. As JSON: ", structured_outputs={"json": RECORD})
    for output in outputs:
        jsonschema.validate(json.loads(output.text), RECORD)
    assert smol.stats()["accepted_tokens"] >= 4 * 4
    assert texts_of(smol, choice=[" 雨 <|im_end|>"]) == [" 雨 <|im_end|>"] * 8


def test_bad_words_are_banned_with_and_without_a_space(smol):
    prompt = "The capital of France is"
    assert sampled(smol, 1, prompt, temperature=0, max_tokens=1)[0].text == " Paris"
    assert "Paris" not in sampled(smol, 1, prompt, temperature=0, max_tokens=8, bad_words=["Paris"])[0].text


def test_biases_allowed_tokens_and_bad_words(llm):
    a, b = frontend_of(llm).intake.tokenizer.encode("ab", False)
    (biased,) = sampled(llm, 1, logit_bias={str(a): 100}, max_tokens=5, logprobs=0)
    assert biased.text == "aaaaa" and biased.logprobs[0][a].logprob < -1  # the model's own
    texts = [each.text for each in sampled(llm, allowed_token_ids=[a, b], bad_words=["aa", "bbb"], max_tokens=30)]
    assert all(re.fullmatch("[ab]{30}", text) and "aa" not in text and "bbb" not in text for text in texts)
    assert any("bb" in text for text in texts)
    (newline,) = frontend_of(llm).intake.tokenizer.encode("\n", False)
    assert sampled(llm, 1, allowed_token_ids=[a, newline], bad_words=["\n"], max_tokens=9)[0].text == "a" * 9


def test_a_grammar_decides_when_the_output_may_end(llm):
    wanted = {"structured_outputs": {"regex": "a{1,9}"}, "logit_bias": {EOS: 100}}
    assert sampled(llm, 1, **wanted)[0].text == "a"
    assert sampled(llm, 1, **wanted, min_tokens=4)[0].text == "aaaa"
    a, b = frontend_of(llm).intake.tokenizer.encode("ab", False)
    stopping = {"structured_outputs": {"regex": "[ab]{9}"}, "logit_bias": {b: 100}, "stop_token_ids": [b]}
    assert sampled(llm, 1, **stopping, min_tokens=4)[0].token_ids == [a, a, a, a, b]
    for beyond_its_end in ({"min_tokens": 20}, {"ignore_eos": True}):
        (output,) = sampled(llm, 1, **wanted, **beyond_its_end)
        assert (output.text, output.finish_reason) == ("a" * 9, "stop")


def test_any_of_a_models_end_tokens_ends_a_grammar(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[EOS - 1, EOS])
    with LLM(folder) as llm:
        outputs = sampled(llm, 32, structured_outputs={"choice": ["a"]}, temperature=100)
    assert {output.token_ids[-1] for output in outputs} == {EOS - 1, EOS}


def test_constraints_that_contradict_fail_only_their_request(llm):
    contradictory = SamplingParams(structured_outputs={"choice": ["ab"]}, bad_words=["b"])
    failed, other = llm.generate(["a", "a"], [contradictory, SamplingParams(max_tokens=4, ignore_eos=True)])
    assert failed.outputs[0].finish_reason == "error" and other.outputs[0].finish_reason == "length"
    assert (
        failed.outputs[0].stop_reason
        == "the constraints cannot be followed beyond 1 tokens: together they allow no token"
    )


def test_a_grammar_past_its_budget_fails_only_its_request(llm):
    ambiguous = {"grammar": 'start: text "."\ntext: text text | text text text text | /[b-y]/'}
    (stop,) = frontend_of(llm).intake.tokenizer.encode(".", False)
    slow = SamplingParams(structured_outputs=ambiguous, logit_bias={stop: -100}, max_tokens=400, n=2)
    failed, other = llm.generate(["a", "a"], [slow, SamplingParams(max_tokens=200, ignore_eos=True)])
    assert other.outputs[0].finish_reason == "length"
    for output in failed.outputs:
        assert output.finish_reason == "error" and "past its budget of 5 ms a token" in output.stop_reason


def test_one_mask_cannot_run_far_past_the_budget(smol):
    """Under the highest limit on items, the first mask of this grammar takes minutes."""
    grammar = "start: s\ns: " + " | ".join("s " * count for count in range(2, 16)) + " | /(?s:.)/"
    (output,) = sampled(smol, 1, structured_outputs={"grammar": grammar})
    assert not output.token_ids and "past its budget" in output.stop_reason


def test_a_mask_is_the_same_under_a_higher_limit(llm, monkeypatch):
    structure = {"grammar": 'start: (letter | "(" start ")")+\nletter: /[a-m]/ | /[h-z]/'}
    usual = sampled(llm, structured_outputs=structure, max_tokens=20)
    monkeypatch.setattr(compiler, "_RISING_ITEMS_IN_A_MASK", (1, 2, 10_000))
    assert [each.text for each in sampled(llm, structured_outputs=structure, max_tokens=20)] == [
        each.text for each in usual
    ]


def chained_schema(count):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(count)}
    return {"$defs": links | {str(count): {"type": "null"}}, "$ref": "#/$defs/0"}


def chained_grammar(count, name):
    return f"start: {name}0\n" + "".join(f"{name}{n}: {name}{n + 1}\n" for n in range(count)) + f'{name}{count}: "null"'


def test_the_longest_chains_of_references_overflow_no_stack(llm):
    most = MAX_PARTS - 3
    assert set(texts_of(llm, json=chained_schema(most))) == {"null"}
    assert set(texts_of(llm, grammar=chained_grammar(most, "RULE"))) == {"null"}


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"const": "a" * MAX_CONSTRAINT_LENGTH}}, "the limit is"),
        ({"json": chained_schema(MAX_PARTS)}, "the limit is 4,096"),
        ({"grammar": chained_grammar(MAX_PARTS, "rule")}, "the limit is 4,096"),
        ({"json": {"required": list(map(str, range(5000)))}}, "the limit is 4,096"),
        ({"json": {"properties": dict.fromkeys(map(str, range(5000)), False)}}, "the limit is 4,096"),
        ({"json": {"enum": [1, {"id": 2**53 + 1}]}}, r"enum holds a number beyond 2\^53"),
        ({"json": {"minimum": 2**53 + 1}}, r"minimum holds a number beyond 2\^53"),
        ({"json": '{"items": ' * 300 + "{}" + "}" * 300}, "nests deeper"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "(" * 4000 + ")" * 4000}, "nest"),
        ({"regex": "a?" * 5000}, "the limit is 4,096"),
        ({"json": {"$ref": "#"}}, "no token can follow"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "start: " + "(" * 4000 + '"a"' + ")" * 4000}, "nest"),
        ({"grammar": 'start: text "b"\ntext[stop="b"]: /.*/'}, "cannot be enforced"),
        ({"choice": []}, "one or more"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(llm, structure, cause):
    with pytest.raises(ValueError, match=cause):
        sampled(llm, structured_outputs=structure)


def test_compiling_stalls_no_other_request(tiny, monkeypatch):
    """There are more slow grammars than the event loop has threads."""
    may_end, compile_now = threading.Event(), Compiler.constraint
    slow = SamplingParams(structured_outputs={"regex": "b"})
    monkeypatch.setattr(Compiler, "constraint", lambda *given: may_end.wait(60) and compile_now(*given))

    async def run():
        async with AsyncLLM(tiny) as llm:
            waiting = [asyncio.create_task(llm.generate("a", slow)) for _ in range(40)]
            await asyncio.sleep(0)
            await llm.generate("a", SamplingParams(max_tokens=2))
            assert not any(task.done() for task in waiting) and not may_end.is_set()
            may_end.set()
            assert {result.outputs[0].text for result in await asyncio.gather(*waiting)} == {"b"}

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(10))
def test_a_mask_depends_only_on_the_tokens_before_it(llm, seed):
    """Whatever right and wrong drafts were looked at on the way."""
    draw, params = random.Random(seed), SamplingParams(seed=seed, structured_outputs={"json": RECORD})
    right = llm.generate("a", params)[0].outputs[0].token_ids
    used = frontend_of(llm).intake.prepare("a", params).samples[0].sequence.constraint
    for committed in range(len(right)):
        drafts = [each if draw.random() < 0.8 else draw.choice([*right, EOS]) for each in right[committed:][:4]]
        tokens = right[:committed] + drafts
        for end in draw.choices(range(committed, len(tokens) + 1), k=3):
            output = Output(tokens, 0, committed, end)
            assert used.mask(output) == used.fresh().mask(output)
            assert used.forced(output) == used.fresh().forced(output)
        assert used.mask(Output(right, 0, committed, committed))[right[committed] // 8] >> right[committed] % 8 & 1
