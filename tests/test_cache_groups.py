"""Cache groups: windows free their KV in every mode, and no block is ever lost."""

import random
import shutil
from dataclasses import replace

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.engine.scheduling.swapping import SwappingScheduler
from runtime.executor.memory import GB, MemoryInfo, MemoryPlan
from runtime.executor.spec import ExecutorSpec, Limits, RankPlacement
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.describe import load_config
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.manager import KVCacheManager
from runtime.paged_kv.offloading import OffloadingCache
from runtime.sequences.sequence import Sequence
from tests.fake_model import FakeCache, expected_tokens, groups_for, only_attention, random_sequences, with_room_for
from tests.support import (
    always_swap,
    assert_same_results,
    edit_weights,
    engine_of,
    free_copies,
    loaded_model,
    mixed_workload,
    with_whole_rounds,
    write_checkpoint,
    write_eagle_head,
)

MODELS = {
    "all windows": {"family": "mistral", "sliding_window": 24},
    "some windows": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
}
LONG = mixed_workload(count=7, longest=260, new_tokens=60)
GROWING = mixed_workload(count=4, longest=36, new_tokens=60, seed=1)  # They are admitted together, and then preempted.
WORKLOAD = GROWING[0] + LONG[0], GROWING[1] + LONG[1]
# Fewer tokens than the longest request has. With some windows, the one full layer can use the others' share.
SMALL = {"kv_cache_tokens": 144}
DRAFTS = {"draft_model": "draft", "num_speculative_tokens": 4}
POOL = DRAFTS | {"draft_workers": 1, "target_workers": 2}


@pytest.fixture(scope="module", params=MODELS)
def windowed(request, tmp_path_factory):
    """A checkpoint, and what it gives from a pool in which no block is ever used twice."""
    folder = tmp_path_factory.mktemp("windowed") / "model"
    model = write_checkpoint(folder, **MODELS[request.param])
    noise = torch.Generator().manual_seed(1)
    edit_weights(
        shutil.copytree(folder, folder.with_name("draft")),
        lambda tensors: {name: x + 0.01 * torch.randn(x.shape, generator=noise) for name, x in tensors.items()},
    )
    with LLM(folder, max_num_seqs=1, enable_prefix_caching=False) as llm:
        expected = llm.generate(*WORKLOAD)
    greedy = expected[len(GROWING[0])]
    logits = model(torch.tensor([greedy.prompt_token_ids + greedy.outputs[0].token_ids])).logits[0]
    assert logits[len(greedy.prompt_token_ids) - 1 : -1].argmax(1).tolist() == greedy.outputs[0].token_ids
    assert max(len(result.prompt_token_ids) for result in expected) > 1.4 * SMALL["kv_cache_tokens"]
    return folder, expected


def engine(folder, **options):
    if options.get("draft_model") == "draft":
        options["draft_model"] = folder.with_name("draft")
    return LLM(folder, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 4, "max_num_batched_tokens": 50}, {"draft_model": "ngram"}, DRAFTS, {"host_kv_gb": 0.01}],
    ids=str,
)
def test_a_context_longer_than_the_pool(windowed, options):
    folder, expected = windowed
    with engine(folder, **SMALL | options) as llm:
        with torch.inference_mode():  # A read of a position that was never written will show.
            loaded_model(llm).runner.cache.blocks.fill_(torch.nan)
        if "host_kv_gb" in options:
            always_swap(llm)
        assert_same_results(llm.generate(*WORKLOAD), expected)
        stats = llm.stats()
    assert (stats["draft_tokens"] > 0) == ("draft_model" in options)
    assert stats["accepted_tokens"] > 50 or options is not DRAFTS
    assert (stats["h2d_bytes"] > 0) == ("host_kv_gb" in options)


@pytest.mark.parametrize(
    "options",
    [POOL, POOL | {"pool_residency": "off"}, DRAFTS | {"pipeline_parallel_size": 2}],
    ids=["pool", "pool without residency", "stages"],
)
def test_workers_run_a_context_longer_than_their_pools(windowed, options):
    folder, expected = windowed
    with engine(folder, **SMALL | options) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)
        stats = llm.stats()
    assert stats["accepted_tokens"] > 50 and (stats["h2d_bytes"] > 0) == ("draft_workers" in options)


def test_whole_rounds_and_graphs_follow_the_windows(windowed, monkeypatch):
    folder, _ = windowed
    prompt = {"prompt_token_ids": list(range(30))}
    params = [SamplingParams(seed=seed, temperature=2, max_tokens=300, ignore_eos=True) for seed in range(2)]
    with engine(folder) as llm:
        expected = llm.generate([prompt] * 2, params)
    with_whole_rounds(monkeypatch)
    with engine(folder, kv_cache_tokens=288, max_num_seqs=2, max_num_batched_tokens=32, **DRAFTS) as llm:
        model, rounds = loaded_model(llm), []
        with torch.inference_mode():
            model.runner.capture(2, 32, (1, 5), record=lambda run: run)
        monkeypatch.setattr(model.rounds, "launch", lambda *x, run=model.rounds.launch: rounds.append(x) or run(*x))
        assert_same_results(llm.generate([prompt] * 2, params), expected)
        assert len(rounds) > 50 and not llm.stats()["preemptions"]


def test_a_prefix_is_reused_only_with_the_windows_before_its_end(windowed):
    folder, _ = windowed
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    first = {"prompt_token_ids": list(range(200))}
    branches = [{"prompt_token_ids": [*range(shared), 7]} for shared in (192, 64)]
    with engine(folder, enable_prefix_caching=False) as llm:
        expected = llm.generate(branches, params)
    for options in ({}, SMALL):
        with engine(folder, **options) as llm:
            llm.generate(first, params)
            results = [llm.generate(branch, params)[0] for branch in branches]
        assert_same_results(results, expected)
        late, early = (result.num_cached_tokens for result in results)
        assert late == 192 and (early < 64 if options else early == 64)  # A small pool has reused early windows.


def test_a_head_that_reads_features_drafts_for_windows(windowed, tmp_path):
    folder, expected = windowed
    head = write_eagle_head(tmp_path / "head")
    with engine(folder, draft_model=head, num_speculative_tokens=3, kv_cache_tokens=400) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)
        assert llm.stats()["draft_tokens"] > 100


def test_gemma_3_holds_five_times_as_many_long_requests():
    config = load_config("gemma-3-27b", load_format="dummy")
    freeing, keeping = (CacheLayout(replace(config, keeps_all_kv=keep), 16) for keep in (False, True))
    assert (freeing.block.layers, freeing.groups.kv_groups) == (10, 7)
    assert keeping.request_bytes(32768) > 5 * freeing.request_bytes(32768)
    stages = [CacheLayout(config, 16, layers).block.layers for layers in (range(31), range(31, 62))]
    assert stages == [5, 5]


def test_a_router_goes_by_the_size_of_a_cache_and_not_by_the_longest_request(tmp_path):
    write_checkpoint(tmp_path, **MODELS["all windows"])
    with LLM(tmp_path, data_parallel_size=2, kv_cache_tokens=1024) as llm:
        assert engine_of(llm).capacity > 100_000
        assert [replica.cache_blocks for replica in engine_of(llm).router.replicas] == [65, 65]


def test_token_ids_stay_addressable_on_a_large_card(tmp_path):
    """Each block has slots for 4,096 token ids if all layers have windows."""
    write_checkpoint(tmp_path, **MODELS["all windows"])

    def blocks(kv_cache_tokens):
        spec = ExecutorSpec(load_config(str(tmp_path)), Limits(16, 2**20, 2048, kv_cache_tokens, 0.9), [4])
        plan = MemoryPlan(spec, RankPlacement("cuda"), MemoryInfo("a card", 180 * GB, 180 * GB))
        return plan.layout.groups.num_blocks(plan.kv_tokens())

    assert blocks(None) == 2**19 - 1
    with pytest.raises(ValueError, match="does not fit"):
        blocks(16 * 2**19)


def test_a_lost_block_is_noticed_as_soon_as_the_scheduler_is_idle():
    cache = KVCacheManager(8, only_attention(4))
    scheduler = Scheduler(cache, 2, 16, EngineStats())
    scheduler.add(sequence := Sequence([1, 2, 3], 9))
    scheduler.plan()
    cache.open((), tokens=5)
    with pytest.raises(AssertionError, match="2 KV blocks are neither free nor in a block table"):
        scheduler.remove(sequence)


@pytest.mark.parametrize("seed", range(200))
def test_the_swapping_scheduler_keeps_every_state_and_window(seed, monkeypatch):
    draw, groups = random.Random(seed), groups_for(seed, monkeypatch)
    monkeypatch.setattr("runtime.paged_kv.offloading._SAVED_AHEAD", draw.choice((0, 6, 99)))
    host, store, cache = Extents(draw.choice((12, 30, 60, 600)), groups), {}, FakeCache(groups)
    pool = OffloadingCache(with_room_for(groups, draw.randint(12, 24)), host, free_copies(), draw.random() < 0.8)
    limits = draw.randint(2, 6), draw.randint(1, 24)
    scheduler = SwappingScheduler(pool, *limits, EngineStats(), token_bytes=1)
    arriving, finished = random_sequences(draw, groups, 30), []
    while arriving or scheduler.running or scheduler.waiting:
        if arriving and draw.random() < 0.4:
            scheduler.add(arriving.pop())
        if (live := [*scheduler.running, *scheduler.waiting]) and draw.random() < 0.02:
            scheduler.remove(draw.choice(live))
        plan = scheduler.plan()
        assert plan or not (scheduler.running or scheduler.waiting)
        wanted = {sequence: draw.randint(0, min(pool.most_rollback, 9)) for sequence in scheduler.may_draft(plan)}
        for sequence, count in scheduler.allow_drafts(wanted, sum(plan.values())).items():
            sequence.tokens += draw.choices(range(3), k=count)
            plan[sequence] += count
        work = scheduler.issue(plan)
        for move in scheduler.take_swaps():
            cache.copy(move.segments, store, move.to_host)
        for sequence, _, chunk in work:
            sequence.verify(chunk, cache.run(chunk))
            if sequence.finish_reason:
                scheduler.remove(sequence)
                finished.append(sequence)
    assert pool.num_free == pool.num_blocks and host.num_free == host.num_blocks
    assert finished and all(sequence.tokens == expected_tokens(sequence) for sequence in finished)
