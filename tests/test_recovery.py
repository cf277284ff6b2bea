"""Children that are killed, stopped or stuck in the middle of a job."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from runtime import LLM, EngineError, SamplingParams
from runtime.executor.processes import child
from runtime.migration import HostStore, KVLayout, MigratingCache
from tests.support import (
    ROOT,
    all_gone,
    assert_same_results,
    constrained_workload,
    descendants,
    engine_of,
    frontend_of,
    mixed_workload,
    processes_of,
    run_python,
    wait_until,
)
from tests.test_http import serving
from tests.test_layouts import PP, TIGHT, TP, always_swap
from tests.test_pipeline import write_adapter

KILL, STOP = signal.SIGKILL, signal.SIGSTOP
DRAFTS = {"draft_model": True, "num_speculative_tokens": 3}
SWAPS = TIGHT | {"host_kv_gb": 0.01, "dma_placement": "process", "kv_cache_tokens": 256}
POOL = DRAFTS | {"draft_workers": 1, "target_workers": 1, "max_num_seqs": 3}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("OUTRIDER_WORKER_TIMEOUT_S", "3")


def named(name, parent=None):
    """The youngest descendant that `ps` shows under that name."""
    for process in sorted(psutil.Process(parent).children(recursive=True), key=lambda each: -each.pid):
        with suppress(psutil.NoSuchProcess):
            if process.cmdline()[-1:] == [name]:
                return process
    raise AssertionError(f"no process is called {name}")


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        (TP, [("rank 1", KILL), ("rank 0", STOP)]),
        (PP | DRAFTS | SWAPS, [("rank 1", STOP), ("the DMA process", KILL), ("rank 0", KILL)]),
        (PP | {"adapter": True}, [("rank 1", KILL)]),
        (SWAPS, [("the DMA process", KILL), ("the DMA process", STOP)]),
        (
            POOL | {"target_workers": 2, "dma_placement": "process", "draft_ahead": "off"},
            [("worker draft 0", KILL), ("worker target 1", KILL), ("worker target 0", STOP), ("the DMA process", STOP)],
        ),
        (
            POOL | {"target_workers": 2, "draft_ahead": "on"},
            [("worker target 1", KILL), ("worker draft 0", KILL), ("worker target 0", KILL)],
        ),
        (POOL | TP, [("rank 1 of worker target 0", KILL), ("rank 0 of worker target 0", STOP)]),
        ({"data_parallel_size": 2, "max_num_seqs": 2}, [("replica 1", KILL), ("replica 0", STOP)]),
        ({"data_parallel_size": 2, "max_num_seqs": 2} | TP, [("rank 1", KILL), ("replica 0", STOP)]),
    ],
    ids=["shards", "stages", "adapter", "swapping", "pool", "ahead", "sharded pool", "replicas", "sharded replicas"],
)
def test_requests_go_on_with_the_same_tokens(tiny, tiny_draft, llm, tmp_path, options, faults):
    files = {"draft_model": tiny_draft, "adapter": write_adapter(tmp_path, tiny, 2)}
    prompts, params = mixed_workload(new_tokens=90)
    if "tensor_parallel_size" not in options:  # shards are slow, and lose masks just as stages do
        prompts, params = map(list.__add__, (prompts, params), constrained_workload())
    expected, seen, others = llm.generate(prompts, params), set(), descendants()
    with LLM(tiny, **{name: files.get(name, value) for name, value in options.items()}) as faulty:
        frontend = frontend_of(faulty)
        if "host_kv_gb" in options:
            always_swap(faulty)
        for count, (name, fault) in enumerate(faults, 1):
            requests = [frontend.intake.prepare(*pair) for pair in zip(prompts, params, strict=True)]
            for request in requests:
                frontend.submit(request)
            while sum(sample.tokens for request in requests for sample in request.samples) < 60:
                frontend.step()
            seen |= descendants() - others
            named(name).send_signal(fault)
            while frontend.busy:
                frontend.step()
            assert_same_results([request.output() for request in requests], expected)
            assert faulty.stats()["worker_restarts"] == count
        seen |= descendants() - others
    assert all_gone(seen)


@pytest.mark.parametrize(("options", "name"), [(PP, "rank 1"), (POOL, "worker target 0")], ids=["stages", "pool"])
def test_repeated_failure_is_a_clear_error(tiny, options, name):
    others = descendants()
    with LLM(tiny, **options | ({"draft_model": tiny} if "draft_model" in options else {})) as llm:
        llm.add_request("a", "hello", SamplingParams(max_tokens=400, ignore_eos=True))
        with pytest.raises(EngineError, match=f"{name} was killed by SIGKILL; it has failed 4 times"):
            for _ in range(1000):
                with suppress(AssertionError):
                    named(name).kill()
                llm.step()
        assert descendants() <= others


def test_a_job_whose_replicas_keep_failing_keeps_its_rows_and_resumes(tiny, llm, tmp_path):
    rows = [{"id": index, "prompt": f"row {index}", "seed": index} for index in range(300)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = tmp_path / "out.jsonl"
    job = ["-m", "runtime.generate", "--model", tiny, "-i", tmp_path / "in.jsonl", "-o", out, "--max-tokens=40"]
    command = [sys.executable, *job, "--data-parallel-size=2", "--max-num-seqs=1"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: out.exists() and out.read_text().count("\n") >= 3, 120)
        seen = psutil.Process(first.pid).children()
        while first.poll() is None:
            with suppress(AssertionError, psutil.NoSuchProcess):
                named("replica 1", first.pid).kill()
        errors = first.stderr.read()
    assert first.returncode == 1 and "it has failed 4 times" in errors and "finished rows are in" in errors, errors
    assert 3 <= out.read_text().count("\n") < len(rows) and all_gone(seen)
    assert run_python(*job, "--resume").returncode == 0
    tokens = {row["id"]: row["token_ids"] for row in map(json.loads, out.read_bytes().splitlines())}
    expected = llm.generate(
        [row["prompt"] for row in rows], [SamplingParams(seed=i, max_tokens=40) for i in range(300)]
    )
    assert tokens == {index: result.outputs[0].token_ids for index, result in enumerate(expected)}


def test_an_idle_hour_is_no_hang(tiny, monkeypatch):
    with LLM(tiny, draft_model=tiny, draft_workers=1, target_workers=1) as llm:
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
        named("worker target 0").suspend()
        llm.add_request("a", "hello")
        assert llm.step() == [] and llm.stats()["worker_restarts"] == 0


@pytest.mark.parametrize(("slow_run", "seconds", "restarts"), [(1, 4, 0), (20, 1000, 1)], ids=["slow", "stuck"])
def test_a_rank_that_still_answers(tiny, llm, tmp_path, monkeypatch, slow_run, seconds, restarts):
    """A first forward may take any time. A later one that never ends is a hang, though the process lives."""
    (tmp_path / "slow_rank.py").write_text(
        f"""import itertools, os, time
from runtime.executor.rank_process import serve
from runtime.model.runner import Runner
def forward(*arguments, usual=Runner.forward, runs=itertools.count(1)):
    if next(runs) == {slow_run} and not os.path.exists(flag := {str(tmp_path / "flag")!r}):
        open(flag, "w")
        time.sleep({seconds})
    return usual(*arguments)
Runner.forward = forward
"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("runtime.executor.ranks.ENTRY", "slow_rank:serve")
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    with LLM(tiny, **TP) as sharded:
        first_ranks = processes_of(engine_of(sharded).executor)
        assert_same_results(sharded.generate("a", params), llm.generate("a", params))
        assert sharded.stats()["worker_restarts"] == restarts and all_gone(first_ranks) == bool(restarts)


@pytest.mark.parametrize("blocks", [1, 200_000], ids=["waiting", "sending a long plan"])
def test_a_stopped_dma_process_is_replaced(blocks):
    store = HostStore(KVLayout(1, 1, 8, torch.float16, 1), blocks)
    with MigratingCache(store, blocks, "cpu", "process") as cache:
        extent, kv = store.reserve(blocks), cache.tensor.normal_().clone()
        (first := named("the DMA process")).suspend()
        cache.write_back(extent, range(blocks), blocks).wait()
        cache.tensor.zero_()
        cache.restore(extent, range(blocks)).wait()
        assert torch.equal(cache.tensor, kv) and all_gone([first])


def test_an_idle_server_replaces_a_rank(tiny):
    with serving(tiny, "--pipeline-parallel-size=2") as server:
        (first := named("rank 0", server.process.pid)).suspend()
        wait_until(lambda: all_gone([first]))
        assert server.fetch("/v1/completions", {"prompt": "a"})[0] == server.fetch("/health")[0] == 200


def test_a_signal_with_no_name_is_a_cause_of_death():
    process = child.Child("a child", "runtime.executor.dma:serve", None)
    process.process.send_signal(signal.SIGRTMIN + 1)
    assert process.cause_of_death() == f"was killed by signal {signal.SIGRTMIN + 1}"
    process.close()


def test_a_child_that_cannot_start_leaves_no_lifeline(monkeypatch):
    monkeypatch.setattr(child, "python_executable", lambda: "/no/such/python")
    before = set(child._lifelines)
    with pytest.raises(FileNotFoundError):
        child.Child("a child", "runtime.executor.dma:serve", None)
    assert child._lifelines <= before
