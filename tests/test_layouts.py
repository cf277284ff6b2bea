"""Modes in combination, on real processes: each gives plain decoding's tokens."""

import io
import json
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.engine.trace import Trace
from runtime.executor.devices import place_replica
from tests.support import (
    all_gone,
    always_swap,
    assert_same_results,
    descendants,
    engine_of,
    mixed_workload,
    run_python,
    script_depths,
)
from tests.test_pipeline import write_adapter

TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
TIGHT = {"kv_cache_tokens": 160, "block_size": 4, "max_num_batched_tokens": 24}


def repetitive_workload():
    """A reward for repeating gives prompt lookup something to find."""
    prompts, params = mixed_workload()
    prompts += [{"prompt_token_ids": [index, 2, 3]} for index in range(4)]
    rewarded = {"max_tokens": 60, "presence_penalty": -2, "repetition_penalty": 0.5}
    return prompts, params + [SamplingParams(seed=index, temperature=index % 2, **rewarded) for index in range(4)]


@pytest.mark.parametrize("drafter", ["model", "ngram"])
@pytest.mark.parametrize("layout", [TP, PP, {"pipeline_parallel_size": 3} | TP], ids=str)
def test_drafts_on_shards_and_stages(tiny, tiny_draft, llm, layout, drafter):
    draft = tiny_draft if drafter == "model" else "ngram"
    with LLM(tiny, draft_model=draft, num_speculative_tokens=3, **layout, **TIGHT) as split:
        assert_same_results(split.generate(*repetitive_workload()), llm.generate(*repetitive_workload()))
        stats = split.stats()
    assert 0 < stats["accepted_tokens"] < stats["verified_drafts"] and stats["preemptions"]


@pytest.mark.parametrize("layout", [TP, PP], ids=str)
def test_the_depth_may_change_on_any_step(tiny, tiny_draft, plain_results, monkeypatch, layout):
    script_depths(monkeypatch, [0, 0, 3, 3, 0, 1, 0, 0, 0, 7])
    with LLM(tiny, draft_model=tiny_draft, host_kv_gb=0.01, **layout, **TIGHT) as llm:
        always_swap(llm)
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert llm.stats()["accepted_tokens"] and llm.stats()["h2d_bytes"]


def test_verification_batches_fill_the_stages(tiny):
    """Its own draft is always right, so a round gives four tokens, and a round of half the requests ends each tick."""
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=3, **PP) as llm:
        llm.generate([f"prompt {index}" for index in range(8)], SamplingParams(seed=1, max_tokens=41, ignore_eos=True))
        assert llm.stats()["rounds"] == 8 * 10 and llm.stats()["ticks"] <= 2 * 10 + 2


@pytest.mark.parametrize("layout", [TP, PP, PP | TP, PP | {"adapter": True, "drop_ratio": 0}], ids=str)
def test_swapping_on_shards_and_stages(tiny, plain_results, tmp_path, layout):
    if "adapter" in layout:
        layout = layout | {"adapter": write_adapter(tmp_path, tiny, 2)}
    with LLM(tiny, host_kv_gb=0.01, **layout, **TIGHT) as llm:
        always_swap(llm)
        prompts, params = mixed_workload()
        # A prompt whose logprobs are still between the stages is computed again, so these come later.
        llm.generate(prompts, [replace(each, prompt_logprobs=None) for each in params])
        stats, host = llm.stats(), engine_of(llm).scheduler.host
        assert_same_results(llm.generate(prompts, params), plain_results)
    assert stats["preemptions"] and stats["d2h_bytes"] and stats["h2d_bytes"] and not stats["recomputed_tokens"]
    assert host.num_free == host.num_blocks


@pytest.mark.parametrize("layout", ["plain", "pool", "stages with a draft"])
def test_replicas(tiny, tiny_draft, llm, layout):
    drafting = {"draft_model": str(tiny_draft), "num_speculative_tokens": 3}
    options = {"plain": {}, "pool": drafting | {"draft_workers": 1, "target_workers": 1}}.get(layout, drafting | PP)
    trace = Trace(text := io.StringIO())
    prompts, params = mixed_workload(28)
    others = descendants()
    with closing(Frontend(EngineOptions(str(tiny), data_parallel_size=2, max_num_seqs=3, **options), trace)) as front:
        children = descendants() - others
        requests = [front.intake.prepare(*pair) for pair in zip(prompts, params, strict=True)]
        for request in requests:
            front.submit(request)
        while front.busy:
            front.step()
        stats = front.stats()
    assert_same_results([request.output() for request in requests], llm.generate(prompts, params))
    assert len(children) == (2 if layout == "plain" else 6) and all_gone(children)
    assert layout == "plain" or 0 < stats["accepted_tokens"] < stats["verified_drafts"]
    assert (stats["d2h_bytes"] > 0) == (layout == "pool")
    trace.finish()
    tracks = [event["args"]["name"] for event in json.loads(text.getvalue()) if event["ph"] == "M"]
    assert {name[:9] for name in tracks} == {"replica 0", "replica 1"}


def test_a_conversation_returns_to_the_replica_that_has_it(tiny):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    with LLM(tiny, data_parallel_size=2) as llm:
        first_turns = llm.generate([{"prompt_token_ids": [index] * 60} for index in range(6)], params)
        for turn in reversed(first_turns):
            (result,) = llm.generate({"prompt_token_ids": [*turn.prompt_token_ids, *turn.outputs[0].token_ids]}, params)
            assert result.num_cached_tokens == 64
        llm.add_request("a", "hello", SamplingParams(max_tokens=400, ignore_eos=True))
        while not llm.step():
            pass
        llm.abort("a")
        assert llm.step()[0].outputs[0].finish_reason == "abort" and not llm.has_unfinished_requests()


def test_a_replica_that_cannot_start_is_a_prompt_error(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match="does not fit in memory"):
        LLM(tiny, data_parallel_size=2, kv_cache_tokens=2**31 - 1)
    with pytest.raises(ValueError, match=r"lists 2 devices for 4 worker"):
        LLM(tiny, data_parallel_size=2, device="cpu,cpu", **TP)
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (PP | {"adapter": "a", "draft_model": "d"}, "each would draft the same positions"),
        (PP | {"draft_model": "d", "draft_workers": 1, "target_workers": 1}, "cannot be a pipeline"),
    ],
)
def test_what_is_still_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        EngineOptions("m", **options)


@pytest.mark.parametrize(
    ("option", "replica", "torchrun", "expected"),
    [
        ("cuda", 1, None, (["cuda:2", "cuda:3"], 25, 2, ())),
        ("cuda:0,cuda:1,cuda:1,cuda:2,cuda:3,cuda:3,cpu,cpu", 2, None, (["cuda:3"] * 2, 25, 1, ())),
        ("cuda", 2, (2, 4, 0, 2), (["cuda:0", "cuda:1"], 50, 1, ())),
        ("cuda", 3, (6, 8, 2, 4), (["cuda"] * 2, 50, 1, range(6, 8))),
    ],
)
def test_four_replicas_of_two_ranks_on_machines_with_four_gpus(monkeypatch, option, replica, torchrun, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("runtime.executor.devices.free_host_bytes", lambda: 100)
    if torchrun:
        names = ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        for name, value in zip(names, (0, *torchrun), strict=True):
            monkeypatch.setenv(name, str(value))
    assert place_replica(option, 2, replica, 4, spans_torchrun=True) == expected


def test_the_schedulers_import_no_torch():
    schedulers = "engine.scheduling.swapping", "engine.data_parallel.router", "pipeline.scheduler", "pool.planner"
    modules = ", ".join(f"runtime.{name}" for name in schedulers)
    assert run_python("-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"
