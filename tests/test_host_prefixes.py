"""With `host_kv_gb`, prefixes that a device has evicted come back from the host, and change no token."""

import random
import shutil

import pytest

from runtime import LLM, SamplingParams
from runtime.costs import CostCurve, CostModel
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.swapping import SwappingScheduler
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.offloading import OffloadingCache
from runtime.sequences.sequence import Sequence
from tests.fake_model import only_attention
from tests.families import FAMILIES
from tests.support import (
    assert_same_drafts,
    assert_same_results,
    free_copies,
    record_drafts,
    with_whole_rounds,
    write_checkpoint,
    write_eagle_head,
)
from tests.test_cache_groups import MODELS

KINDS = {"attention": {}, "recurrent": FAMILIES["qwen3.5"]} | MODELS
PARAMS = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, repetition_penalty=1.1, logprobs=0)
# The device holds about two of the eight conversations.
CROWDED = {"kv_cache_tokens": 512, "max_num_seqs": 2, "host_kv_gb": 0.05}
POOL = {"num_speculative_tokens": 2, "draft_workers": 1, "target_workers": 2}


@pytest.fixture(autouse=True)
def restoring_always_pays(monkeypatch):
    """A tiny model computes about as fast as it copies."""
    monkeypatch.setattr(CostModel, "restoring_pays", lambda *_: True)


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("model"), **KINDS[request.param])
    return folder


def converse(llm, turns=3, params=PARAMS, salts=(None, None, None)):
    """The results of eight conversations' turns. Each prompt is the last one, its answer, and 60 new tokens.

    Every other conversation has a template that drops a prompt's last tokens once the turn is past, as Qwen3's does.
    """
    draw = random.Random(0)
    histories = [[] for _ in range(8)]
    results = []
    for salt in salts[:turns]:
        histories = [history + draw.choices(range(256), k=60) for history in histories]
        results += llm.generate([{"prompt_token_ids": each, "cache_salt": salt} for each in histories], params)
        histories = [
            result.prompt_token_ids[: -3 if index % 2 else None] + result.outputs[0].token_ids
            for index, result in enumerate(results[-8:])
        ]
    return results


def assert_most_is_cached(llm, results):
    stats = llm.stats()
    assert all(result.num_cached_tokens >= 128 for result in results[-8:])  # The second turn's prompt had 137 or 140.
    assert 400 < stats["host_cached_tokens"] <= stats["cached_prompt_tokens"]


@pytest.mark.parametrize("layout", ["one device", "stages", "shards", "pool"])
def test_conversations_that_push_each_other_out_are_not_computed_again(model, layout):
    layouts = {
        "stages": {"pipeline_parallel_size": 2},
        "shards": {"tensor_parallel_size": 2},
        "pool": POOL | {"draft_model": model, "kv_cache_tokens": 288},
    }
    with LLM(model, enable_prefix_caching=False) as plain:
        expected = converse(plain)
    with LLM(model, **CROWDED | layouts.get(layout, {})) as llm:
        results = converse(llm)
        assert_most_is_cached(llm, results)
    assert_same_results(results, expected)


@pytest.mark.parametrize("layout", ["whole rounds", "pool"])
def test_a_head_drafts_the_same_from_restored_features(tiny, tmp_path, monkeypatch, layout):
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    head = {"draft_model": write_eagle_head(tmp_path / "head"), "num_speculative_tokens": 2}
    drafts = record_drafts(monkeypatch)
    with LLM(tiny, enable_prefix_caching=False, **head) as plain:
        expected = converse(plain, params=params)
    expected_drafts = dict(drafts)
    drafts.clear()
    if layout == "whole rounds":
        with_whole_rounds(monkeypatch)
    with LLM(tiny, **CROWDED | head | (POOL if layout == "pool" else {})) as llm:
        results = converse(llm, params=params)
        assert_most_is_cached(llm, results)
    assert_same_results(results, expected)
    assert_same_drafts(drafts, expected_drafts)


@pytest.mark.parametrize("layout", ["one device", "pool"])
def test_salts_and_new_weights_keep_prefixes_apart(tiny, tiny_draft, layout):
    with LLM(tiny, **CROWDED | (POOL | {"draft_model": tiny_draft} if layout == "pool" else {})) as llm:
        converse(llm, salts=("ann", "bob", None))
        assert llm.stats()["cached_prompt_tokens"] == 0
        converse(llm, turns=1, salts=["ann"])
        assert llm.stats()["host_cached_tokens"] == 8 * 48
        llm.update_weights(tiny_draft)
        results = converse(llm, turns=1, salts=["ann"])
        assert llm.stats()["cached_prompt_tokens"] == 8 * 48
    with LLM(tiny_draft) as new:
        assert_same_results(results, converse(new, turns=1))


def test_a_pool_keeps_a_prompt_that_had_one_token_for_an_answer(tiny, tiny_draft):
    with LLM(tiny, draft_model=tiny_draft, pool_residency="off", **CROWDED | POOL) as llm:
        results = converse(llm, turns=2, params=SamplingParams(max_tokens=1))
        assert [result.num_cached_tokens for result in results] == [0] * 8 + [48] * 8
        assert llm.stats()["migrations"] == 0


def test_nothing_is_kept_without_prefix_caching(tiny, tmp_path):
    with LLM(shutil.copytree(tiny, tmp_path / "model"), enable_prefix_caching=False, **CROWDED) as llm:
        converse(llm)
        assert llm.stats()["cached_prompt_tokens"] == llm.stats()["d2h_bytes"] == 0


def compute(cache, first):
    """Puts a sequence of four blocks through the cache, and returns their hashes."""
    hashes = Sequence(list(range(first, first + 16)), 99).hashes(4)
    table = cache.open((), 16)
    table.computed = 16
    cache.publish(table, hashes)
    cache.release(table)
    return hashes


def test_a_prefix_is_restored_only_if_that_is_quicker(monkeypatch):
    monkeypatch.undo()
    cache = OffloadingCache(4, Extents(8, only_attention(4)), free_copies())
    evicted, _ = compute(cache, 0), compute(cache, 100)
    for copy_seconds, hit in ((15.0, evicted), (17.0, [])):  # Computing takes a second a token.
        cache.costs.copy = CostCurve([(0, copy_seconds)])
        assert cache.cached_prefix(evicted) == hit


@pytest.mark.parametrize(("copy_seconds", "started"), [(0.5, 2), (9.0, 1)])
def test_a_step_does_not_wait_for_the_long_restores_of_later_requests(copy_seconds, started):
    cache = OffloadingCache(10, Extents(30, only_attention(4)), free_copies())
    cache.costs.copy = CostCurve([(0, copy_seconds)])
    for first in (0, 100, 200, 300, 400):
        compute(cache, first)
    scheduler = SwappingScheduler(cache, 4, 64, EngineStats(), token_bytes=1)
    for first in (0, 100):
        scheduler.add(Sequence(list(range(first, first + 17)), 99))
    assert list(scheduler.plan().values()) == [1] * started


def test_running_requests_take_the_host_from_cached_prefixes():
    cache = OffloadingCache(4, host := Extents(6, only_attention(4)), free_copies())
    evicted, _ = compute(cache, 0), compute(cache, 100)
    extent = host.reserve(16)
    assert cache.cached_prefix(evicted) == evicted[:2]  # A prefix is evicted from its end.
    assert host.grow(extent, 24) and cache.cached_prefix(evicted) == []
    cache.copies.clear()
    compute(cache, 200)
    assert not cache.copies
