"""Scheduling, the prefix cache, sampling and text, on one device."""

import gc
import math
import random
import weakref
from collections import Counter

import pytest
import torch
import transformers

from runtime import LLM, EngineError, SamplingParams
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.paged_kv.manager import KVCacheManager
from tests.fake_model import FakeCache, expected_tokens, only_attention, random_sequence
from tests.support import EOS, VOCAB, assert_same_results, engine_of, frontend_of, loaded_model, mixed_workload


def ids(*tokens):
    return {"prompt_token_ids": list(tokens)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 5},
        {"kv_cache_tokens": 112, "block_size": 8},
        {"block_size": 1, "max_num_seqs": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("overlap", [False, True])
def test_batching_changes_nothing(tiny, plain_results, options, overlap):
    with LLM(tiny, **options) as llm:
        engine_of(llm).overlap = overlap
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert llm.stats()["cached_prompt_tokens"] > 0
        assert (llm.stats()["recomputed_tokens"] > 0) == ("kv_cache_tokens" in options)


@pytest.mark.parametrize("seed", range(60))
def test_scheduler_properties(seed):
    """No block is leaked or written by two owners, every read sees the right KV, and every request ends."""
    draw = random.Random(seed)
    size = draw.choice((1, 3, 4))
    pool = KVCacheManager(draw.randint(40, 80) // size, only_attention(size), prefix_caching=draw.random() < 0.8)
    scheduler, cache = Scheduler(pool, draw.randint(1, 6), draw.randint(1, 24), EngineStats()), FakeCache(pool.groups)
    arriving, finished = [random_sequence(draw) for _ in range(25)], []
    for _ in range(5000):
        if arriving and draw.random() < 0.3:
            scheduler.add(arriving.pop())
        if (live := [*scheduler.running, *scheduler.waiting]) and draw.random() < 0.02:
            scheduler.remove(draw.choice(live))
        plan = scheduler.plan()
        wanted = {sequence: draw.randint(0, 3) for sequence in scheduler.may_draft(plan)}
        for sequence, count in scheduler.allow_drafts(wanted, sum(plan.values())).items():
            sequence.tokens += draw.choices(range(3), k=count)
            plan[sequence] += count
        assert sum(plan.values()) <= scheduler.max_tokens and len(scheduler.running) <= scheduler.max_seqs
        held = Counter(block for sequence in scheduler.running for block in sequence.tables[pool].blocks)
        assert len(held) + pool.num_free == pool.num_blocks
        for sequence, _, chunk in scheduler.issue(plan):
            assert all(held[chunk.blocks[position // size]] == 1 for position in range(chunk.start, chunk.end))
            sequence.verify(chunk, cache.run(chunk))
            if sequence.finish_reason:
                scheduler.remove(sequence)
                finished.append(sequence)
        if not (arriving or scheduler.running or scheduler.waiting):
            break
    assert not (arriving or scheduler.running or scheduler.waiting) and pool.num_free == pool.num_blocks
    assert finished and all(sequence.tokens == expected_tokens(sequence) for sequence in finished)


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_the_same_whole_blocks_twice(tiny, prompt_logprobs):
    params = SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=prompt_logprobs)
    with LLM(tiny) as llm:
        first, second = (llm.generate(ids(*range(32)), params) for _ in range(2))
    assert_same_results(second, first)
    assert second[0].num_cached_tokens == (0 if prompt_logprobs else 16)
    assert len(second[0].prompt_logprobs or ()) == (32 if prompt_logprobs else 0)


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_one_token_past_a_block(tiny, llm, overlap):
    prompts, params = [ids(*range(16)), ids(*range(50, 66))], SamplingParams(seed=1, max_tokens=10, ignore_eos=True)
    with LLM(tiny, kv_cache_tokens=48) as small:
        engine_of(small).overlap = overlap
        assert_same_results(small.generate(prompts, params), llm.generate(prompts, params))
        assert small.stats()["preemptions"] == 1


def test_a_request_larger_than_the_cache(tiny):
    with LLM(tiny, kv_cache_tokens=32) as llm:
        with pytest.raises(ValueError, match="whole cache holds 32"):
            llm.generate(ids(*range(30)), SamplingParams(max_tokens=4))
        (output,) = llm.generate(ids(*range(30)), SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs
        assert (len(output.token_ids), output.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    "prompt",
    ["", ids(), ids(VOCAB), ids(-1), ids(1.5), ids(True), "x" * 600, "x" * 10**7, "\ud800", 7, {"text": "a"}],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_prompt_runs_nothing_and_leaves_the_engine_usable(llm, prompt):
    before = llm.stats()["requests"]
    with pytest.raises(ValueError):
        llm.generate(["fine", prompt])
    llm.generate("fine", SamplingParams(max_tokens=1))
    assert llm.stats()["requests"] == before + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 10**9},
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": -0.1},
        {"max_tokens": -1},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: 101}},
        {"allowed_token_ids": []},
        {"bad_words": [""]},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"schema": {}}},
        {"max_tokens": True},
        {"min_tokens": 300},
        {"stop": [""]},
        {"stop": ["a"] * 1000},
        {"stop_token_ids": 3},
        {"logprobs": 10**6},
        {"repetition_penalty": 0},
        {"ignore_eos": 1},
    ],
)
def test_bad_sampling_parameters(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 0.6, "top_p": 0.8}, {"temperature": 2, "top_k": 6}, {"min_p": 0.1}], ids=str
)
def test_samples_follow_the_distribution(llm, fields):
    row = llm.generate("a", SamplingParams(max_tokens=1, logprobs=256))[0].outputs[0].logprobs[0]
    ranked = sorted(row, key=lambda token: row[token].rank)[: fields.get("top_k")]
    weights = (torch.tensor([row[token].logprob for token in ranked]) / fields.get("temperature", 1)).softmax(0)
    weights *= (weights.cumsum(0) - weights < fields.get("top_p", 2)) & (weights >= fields.get("min_p", 0) * weights[0])
    counts = Counter(
        output.token_ids[0]
        for output in llm.generate("a", SamplingParams(n=3000, max_tokens=1, seed=5, **fields))[0].outputs
    )
    expected, seen = 3000 * weights / weights.sum(), torch.tensor([counts[token] for token in ranked])
    assert not fields or seen[weights > 0].sum() == 3000
    common = expected > 5
    chi_square = ((seen - expected) ** 2 / expected)[common].sum()
    assert torch.special.gammaincc((common.sum() - 1) / 2, chi_square / 2) > 1e-3


def test_logits_are_scored_in_slices(llm, plain_results, monkeypatch):
    stage, rows = loaded_model(llm).runner.stage, []
    monkeypatch.setattr("runtime.model.sampling.sampler.LOGIT_ROWS", 3)
    monkeypatch.setattr(stage, "logits", lambda x, head=stage.logits: rows.append(len(x)) or head(x))
    assert_same_results(llm.generate(*mixed_workload()), plain_results)
    assert max(rows) == 3


def test_unseeded_requests_differ(llm):
    first, second = llm.generate(["same"] * 2, SamplingParams(max_tokens=20, ignore_eos=True))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_penalties_and_min_tokens_follow_their_definitions(llm):
    fields = {"repetition_penalty": 1.4, "presence_penalty": -1.0, "frequency_penalty": 0.6}
    prompt, stops = [3, 4, 4, 9], list(range(0, 256, 2))
    (output,) = llm.generate(
        ids(*prompt), SamplingParams(temperature=0, max_tokens=60, min_tokens=40, stop_token_ids=stops, **fields)
    )[0].outputs
    model = transformers.AutoModelForCausalLM.from_pretrained(frontend_of(llm).config.folder)
    rows = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 :].detach()
    for count, token in enumerate(output.token_ids):
        logits, earlier = rows[count], output.token_ids[:count]
        for seen in {*prompt, *earlier}:
            logits[seen] *= 1 / 1.4 if logits[seen] > 0 else 1.4
            logits[seen] -= 0.6 * earlier.count(seen) - (seen in earlier)
        if count < 40:
            logits[[*stops, EOS]] = -torch.inf
        assert token == logits.argmax()
    assert len(output.token_ids) > 40 and output.stop_reason == output.token_ids[-1] and len(set(output.token_ids)) < 40


@pytest.fixture(scope="module")
def without_overlap(tiny):
    """An engine that never launches a step ahead, which would take a token from a script."""
    with LLM(tiny, enforce_eager=True) as llm:
        engine_of(llm).overlap = False
        yield llm


def stream_script(llm, monkeypatch, text, **fields):
    """The updates of a request whose model writes exactly `text`, a byte a token, and then ends."""
    script = iter([*frontend_of(llm).intake.tokenizer.encode(text, add_special_tokens=False), EOS])
    stage = loaded_model(llm).runner.stage
    monkeypatch.setattr(
        stage.kernels, "sample", lambda *_: torch.tensor([next(script)], dtype=torch.int32, device=stage.device)
    )
    llm.add_request("scripted", "go", SamplingParams(**fields))
    updates = []
    while llm.has_unfinished_requests():
        updates += [update.outputs[0] for update in llm.step()]
    return updates


def test_an_emoji_split_over_tokens(without_overlap, monkeypatch):
    updates = stream_script(without_overlap, monkeypatch, "a🌧é")
    assert [update.text for update in updates] == ["a", "", "", "", "🌧", "", "é", ""]
    assert updates[-1].token_ids == [EOS] and updates[-1].finish_reason == "stop"
    assert "".join(update.text for update in stream_script(without_overlap, monkeypatch, "a🌧", max_tokens=3)) == "a"


@pytest.mark.parametrize(
    ("fields", "pieces", "reason"),
    [
        ({"stop": "END"}, ["a", "EN!", "b"], "END"),
        ({"stop": ["END", "bEN"]}, ["a", "EN!"], "bEN"),
        ({"stop": "N!", "include_stop_str_in_output": True}, ["a", "E", "N", "!"], "N!"),
        ({"stop": "Dc?"}, ["a", "E", "N", "!", "b", "E", "N", "Dc"], None),
        ({"stop": "EN", "min_tokens": 4}, ["a", "EN", "!", "b"], "EN"),
    ],
)
def test_stop_strings_are_held_back(without_overlap, monkeypatch, fields, pieces, reason):
    updates = stream_script(without_overlap, monkeypatch, "aEN!bENDc", **fields)
    assert [update.text for update in updates if update.text] == pieces
    assert updates[-1].stop_reason == reason


@pytest.mark.parametrize("overlap", [False, True])
def test_abort_frees_blocks_and_reports_once(tiny, overlap):
    with LLM(tiny, max_num_seqs=1) as llm:
        engine_of(llm).overlap = overlap
        for name in "ab":
            llm.add_request(name, "hello", SamplingParams(ignore_eos=True))
        llm.step()
        for name in ("a", "b", "a", "unknown"):
            llm.abort(name)
        assert [(update.request_id, update.outputs[0].finish_reason) for update in llm.step()] == [
            ("a", "abort"),
            ("b", "abort"),
        ]
        pool = engine_of(llm).scheduler.cache
        assert not llm.has_unfinished_requests() and pool.num_free == pool.num_blocks


def test_close_frees_the_model(tiny):
    gc.disable()
    try:
        with LLM(tiny, draft_model="ngram") as llm:
            llm.generate("hi", SamplingParams(max_tokens=2))
            cache = weakref.ref(loaded_model(llm).runner.cache.blocks)
        assert cache() is None
    finally:
        gc.enable()
    with pytest.raises(EngineError, match="closed"):
        llm.generate("hi")
