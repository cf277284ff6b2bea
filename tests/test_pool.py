"""Pools of real worker processes."""

import os
import subprocess
import sys

import psutil
import pytest

from runtime import LLM
from tests.support import ROOT, all_gone, assert_same_results, engine_of, mixed_workload, processes_of, wait_until


def pool(tiny, tiny_draft, drafts=2, targets=2, **options):
    settings = {"num_speculative_tokens": 3, "max_num_seqs": 3, "draft_max_num_seqs": 5} | options
    return LLM(tiny, draft_model=tiny_draft, draft_workers=drafts, target_workers=targets, **settings)


def assert_nothing_leaked(llm):
    engine = engine_of(llm)
    wait_until(lambda: not engine.step() and not any(worker.batches or worker.transfers for worker in engine.executors))
    assert all(worker.cache.num_free == worker.cache.num_blocks for worker in engine.executors)
    assert all(spec.host.num_free == spec.host.num_blocks for spec in engine.planner.state.specs)


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        ((2, 2), {"kv_cache_tokens": 192, "max_num_batched_tokens": 24}),
        ((1, 2), {"kv_cache_tokens": 192, "tensor_parallel_size": 2}),
        ((2, 2), {"pool_policy": "paired"}),
        ((2, 2), {"pool_policy": "colocated"}),
        ((1, 1), {"pool_policy": "colocated", "tensor_parallel_size": 4}),
        ((1, 1), {"pool_residency": "off", "dma_placement": "process", "host_kv_gb": 0.0006}),
        ((1, 3), {"num_speculative_tokens": "auto", "draft_max_num_seqs": None}),
    ],
    ids=str,
)
def test_the_tokens_of_plain_decoding(tiny, tiny_draft, plain_results, workers, options):
    with pool(tiny, tiny_draft, *workers, **options) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        stats = llm.stats()
        assert 0 < stats["accepted_tokens"] < stats["verified_drafts"] and stats["d2h_bytes"] > 0
        if "kv_cache_tokens" in options:
            assert stats["migrations"] > 0 and engine_of(llm).planner.state.evictions > 0
        assert (stats["h2d_bytes"] == 0) == ("pool_policy" in options)
        assert stats["recomputed_tokens"] == 0
        assert_nothing_leaked(llm)
        children = [each for executor in engine_of(llm).executors.values() for each in processes_of(executor)]
    assert all_gone(children)


def test_a_worker_that_cannot_start_is_a_prompt_error(tiny, tiny_draft):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match="does not fit in memory"):
        pool(tiny, tiny_draft, 1, 1, kv_cache_tokens=2**31 - 1)
    assert set(psutil.Process().children()) == before


def test_an_unguarded_script_runs_once_and_its_death_leaves_nothing(tiny, tiny_draft, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""from runtime import LLM, SamplingParams
print("started", flush=True)
model, draft, params = {str(tiny)!r}, {str(tiny_draft)!r}, SamplingParams(seed=1, max_tokens=9)
engines = [LLM(model, draft_model=draft, draft_workers=1, target_workers=1, dma_placement="process"),
           LLM(model, pipeline_parallel_size=2)]
print(len({{llm.generate("hi", params)[0].outputs[0].text for llm in engines}}), flush=True)
input()"""
    )
    shared_before = set(os.listdir("/dev/shm"))
    with subprocess.Popen(
        [sys.executable, script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        assert [parent.stdout.readline(), parent.stdout.readline()] == ["started\n", "1\n"]
        children = psutil.Process(parent.pid).children(recursive=True)
        listening = [each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"]
        assert len(children) == 6 and set(listening) <= {"127.0.0.1"}
        parent.kill()
        wait_until(lambda: all_gone(children), 10)
        assert parent.stdout.read() == ""
    assert set(os.listdir("/dev/shm")) <= shared_before
