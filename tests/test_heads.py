"""Every head in every layout. No token shows whether a head is fed rightly, so these compare its drafts too."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.describe import load_config
from tests.families import FAMILIES
from tests.support import (
    always_swap,
    assert_same_drafts,
    assert_same_results,
    constrained_workload,
    edit_weights,
    engine_of,
    frontend_of,
    hot_workload,
    loaded_model,
    mixed_workload,
    processes_of,
    record_drafts,
    script_depths,
    with_whole_rounds,
    write_checkpoint,
    write_dflash_head,
    write_eagle_head,
)
from tests.test_hybrid import add_mtp_head

HEADS = "eagle", "dflash", "mtp"
DEPTH = {"num_speculative_tokens": 3}
TIGHT = {"kv_cache_tokens": 160, "block_size": 4, "enable_prefix_caching": False}
POOL = {"draft_workers": 1, "target_workers": 1, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    """Gives a target and a head for it, by the head's name."""

    @functools.cache
    def pair(name):
        folder = tmp_path_factory.mktemp(name)
        if name != "mtp":
            return tiny, {"eagle": write_eagle_head, "dflash": write_dflash_head}[name](folder)
        write_checkpoint(folder, **FAMILIES["qwen3.5"])
        add_mtp_head(folder)
        return folder, "mtp"

    return pair


@pytest.fixture(scope="module")
def expected(pair, tmp_path_factory):
    """Gives plain decoding's results, and a head's drafts for one request at a time with its own embedding."""

    @functools.cache
    def expected(name):
        target, head = pair(name)
        if name != "mtp":
            head = shutil.copytree(head, tmp_path_factory.mktemp("own") / "head")
            embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
            edit_weights(head, lambda tensors: tensors | {"embed_tokens.weight": embedding})
        with pytest.MonkeyPatch.context() as monkeypatch, LLM(target) as plain:
            drafts = record_drafts(monkeypatch)
            with LLM(target, draft_model=head, max_num_seqs=1, enable_prefix_caching=False, **DEPTH) as llm:
                llm.generate(*hot_workload())
            return plain.generate(*hot_workload()), dict(drafts)

    return expected


SETTINGS = {
    "prefix caching": {"block_size": 4},
    "chunked prefill": {"max_num_batched_tokens": 26},
    "preemption": TIGHT,
    "swapping": TIGHT | {"host_kv_gb": 0.01},
    "graphs": {},
    "whole rounds": {},
    "shards": {"tensor_parallel_size": 2},
    "stages": {"pipeline_parallel_size": 2, "block_size": 4},
    "three stages swapping": TIGHT | {"pipeline_parallel_size": 3, "host_kv_gb": 0.01, "max_num_batched_tokens": 26},
    "stages of shards": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
    "pool": POOL | {"block_size": 4, "max_num_batched_tokens": 26},
    "pool migrating": POOL
    | {"draft_workers": 2, "target_workers": 2, "pool_residency": "off", "enable_prefix_caching": False},
    "pool of shards": POOL | {"tensor_parallel_size": 2},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", HEADS)
def test_no_setting_changes_a_draft_or_a_token(pair, expected, monkeypatch, name, setting):
    (target, head), (results, plain_drafts), options = pair(name), expected(name), SETTINGS[setting]
    if "kv_cache_tokens" in options and (cells := CacheLayout(load_config(str(target)), 4).cells):
        options = options | {"kv_cache_tokens": 120 + 4 * (4 * cells.blocks - cells.state_blocks)}  # for three states
    drafts = record_drafts(monkeypatch)
    if setting == "whole rounds":
        with_whole_rounds(monkeypatch)
    with LLM(target, draft_model=head, **DEPTH, **options) as llm:
        if "swapping" in setting:
            always_swap(llm)
        if setting == "graphs":
            with torch.inference_mode():
                for runner in (loaded_model(llm).runner, loaded_model(llm).drafter.runner):
                    runner.capture(128, 256, (1, 4), record=lambda run: run)
        for _ in range(2):
            drafts.clear()
            assert_same_results(own := llm.generate(*hot_workload()), results)
            assert_same_drafts(drafts, plain_drafts)
        stats = llm.stats()
        assert setting != "whole rounds" or loaded_model(llm).rounds
    assert stats["accepted_tokens"] > 20
    assert bool(stats["preemptions"]) == ("kv_cache_tokens" in options)
    assert bool(stats["d2h_bytes"]) == ("host_kv_gb" in options or "pool" in setting)
    assert bool(stats["migrations"]) == (setting == "pool migrating")
    assert any(each.num_cached_tokens for each in own) == ("enable_prefix_caching" not in options)


@pytest.mark.parametrize("layout", ["stages", "pool"])
@pytest.mark.parametrize("name", HEADS)
def test_drafts_are_the_same_after_each_worker_is_lost(pair, expected, monkeypatch, name, layout):
    (target, head), (results, plain_drafts) = pair(name), expected(name)
    drafts = record_drafts(monkeypatch)
    with LLM(target, draft_model=head, **DEPTH, **SETTINGS[layout]) as llm:
        frontend, engine = frontend_of(llm), engine_of(llm)
        for victim in range(2):
            requests = [frontend.intake.prepare(*each) for each in zip(*hot_workload(), strict=True)]
            for request in requests:
                frontend.submit(request)
            while sum(request.samples[0].tokens for request in requests) < 30:
                frontend.step()
            executors = engine.executors.values() if layout == "pool" else [engine.executor]
            [process for executor in executors for process in processes_of(executor)][victim].kill()
            drafts.clear()
            while frontend.busy:
                frontend.step()
            assert_same_results([request.output() for request in requests], results)
            assert_same_drafts(drafts, plain_drafts)
        assert llm.stats()["worker_restarts"] == 2


@pytest.mark.parametrize("layout", [{}, {"pipeline_parallel_size": 2}, POOL], ids=["one device", "stages", "pool"])
@pytest.mark.parametrize("name", ["eagle", "dflash"])
def test_every_kind_of_request_keeps_its_tokens(pair, llm, monkeypatch, name, layout):
    target, head = pair(name)
    script_depths(monkeypatch, [3, 0, 5, 1, 0, 0], probes=[None, None, 2])
    options = layout | (DEPTH if layout is POOL else {})
    with LLM(target, draft_model=head, max_num_batched_tokens=40, kv_cache_tokens=500, **options) as drafted:
        for workload in (mixed_workload, constrained_workload):
            assert_same_results(drafted.generate(*workload()), llm.generate(*workload()))
        assert drafted.stats()["verified_drafts"] > 0


@pytest.mark.parametrize("layout", ["one device", "whole rounds", "pool"])
@pytest.mark.parametrize("name", ["eagle", "dflash"])
def test_from_one_token_to_the_end_of_the_context(pair, monkeypatch, name, layout):
    target, head = pair(name)
    prompts = [{"prompt_token_ids": [5] * length} for length in (1, 2, 30, 38, 39)]
    params = SamplingParams(temperature=3, seed=0, max_tokens=None, ignore_eos=True)
    with LLM(target, max_model_len=40) as plain:
        results = plain.generate(prompts, params)
    if layout == "whole rounds":
        with_whole_rounds(monkeypatch)
    with LLM(
        target, draft_model=head, max_model_len=40, block_size=4, **DEPTH, **POOL if layout == "pool" else {}
    ) as llm:
        assert_same_results(llm.generate(prompts, params), results)
        assert llm.stats()["accepted_tokens"] > 0


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "int8"}, {"draft_quantization": "int8"}, {"dtype": "bfloat16"}], ids=str
)
@pytest.mark.parametrize("name", ["eagle", "dflash"])
def test_rough_numbers_leave_most_first_drafts(pair, expected, monkeypatch, name, options):
    (target, head), (_, plain_drafts) = pair(name), expected(name)
    drafts = record_drafts(monkeypatch)
    with LLM(target, draft_model=head, **DEPTH, **options) as drafted:
        drafted.generate(*hot_workload())
    same = [drafts[key][0] == plain_drafts[key][0] for key in drafts.keys() & plain_drafts.keys()]
    assert len(same) > 50 and sum(same) > 0.9 * len(same)


@pytest.mark.parametrize(
    "setting", ["graphs", "swapping", "three stages swapping", "stages of shards", "pool migrating"]
)
@pytest.mark.parametrize("name", HEADS)
def test_an_emulated_head_has_its_scripted_acceptance_only_if_its_features_arrive(pair, name, setting):
    target, head = pair(name)
    card = {"device": "emulated:h100", "load_format": "dummy"}
    with LLM(target, **card) as plain:
        results = plain.generate(*hot_workload(new_tokens=60))
    with LLM(target, draft_model=head, scripted_acceptance=1, **card, **DEPTH, **SETTINGS[setting]) as llm:
        if "swapping" in setting:
            always_swap(llm)
        assert_same_results(llm.generate(*hot_workload(new_tokens=60)), results)
        stats = llm.stats()
    assert stats["accepted_tokens"] == stats["verified_drafts"] > 200
