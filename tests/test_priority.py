"""Priorities and deadlines order the work in every mode, and change no token."""

import asyncio
import itertools
import json
import time

import pytest

from runtime import LLM, AsyncLLM
from runtime.engine.data_parallel.router import Replica, Router
from runtime.engine.scheduling.scheduler import share_budget
from runtime.engine.scheduling.waiting import PROMOTED_AFTER
from runtime.sequences.sequence import Sequence
from tests.support import assert_same_results, frontend_of, mixed_workload, with_whole_rounds
from tests.test_fairness import MODES, exactly, ids, start, steps_until_a_token
from tests.test_jobs import Runner


def queue_a_batch(llm, count=500, tokens=400):
    for index in range(count):
        llm.add_request(f"batch {index}", ids(20, first=index % 256), exactly(tokens), priority=1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [{"max_num_seqs": 16}, {"kv_cache_tokens": 512, "lookahead": "on"}, {"max_num_batched_tokens": 64}],
    ids=["by the slots", "by the cache", "by the budget"],
)
def test_an_urgent_request_passes_500_that_hold_the_engine(tiny, mode, options):
    with start(tiny, mode, **options) as llm:
        queue_a_batch(llm)
        for number in range(PROMOTED_AFTER + 8):  # A promotion falls among these.
            llm.step()
            llm.add_request(name := f"urgent {number}", ids(40, first=number), exactly(1))
            assert steps_until_a_token(llm, name) <= 3 + (mode == "pipeline")


def test_an_urgent_request_starts_while_every_step_preempts(tiny):
    with LLM(tiny, kv_cache_tokens=1024, block_size=4, lookahead="off") as llm:
        for index in range(200):  # A step needs more new blocks than one victim has.
            llm.add_request(str(index), ids(5 + index % 4, first=index), exactly(100), priority=1)
        while not llm.stats()["preemptions"]:
            llm.step()
        llm.add_request("urgent", ids(40), exactly(1))
        assert steps_until_a_token(llm, "urgent") <= 3


def test_an_urgent_request_interrupts_whole_rounds(tiny, tiny_draft, monkeypatch):
    with_whole_rounds(monkeypatch)
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=2, max_num_seqs=2) as llm:
        queue_a_batch(llm)
        for _ in range(6):
            llm.step()
        assert frontend_of(llm).engine._round_in_flight
        llm.add_request("urgent", ids(40), exactly(1))
        assert steps_until_a_token(llm, "urgent") <= 3


@pytest.mark.parametrize("layout", ["pool", "pool with a full host", "replicas"])
def test_workers_take_an_urgent_request_before_any_other_ends(tiny, tiny_draft, layout):
    pool = {"draft_model": tiny_draft, "draft_workers": 1, "target_workers": 1}
    options = {
        "pool": pool,
        "pool with a full host": pool | {"host_kv_gb": 0.003},
        "replicas": {"data_parallel_size": 2},
    }
    with LLM(tiny, max_num_seqs=4, **options[layout]) as llm:
        queue_a_batch(llm)
        steps_until_a_token(llm, "batch 0")
        llm.add_request("urgent", ids(300, first=9), exactly(1))
        steps_until_a_token(llm, "urgent")
        assert llm.stats()["requests"] == 1


def test_replicas_take_no_more_urgent_requests_than_they_have_slots():
    router = Router([Replica(index, 4, 100) for index in range(2)], 16, True)
    for priority in (1, 0):
        for _ in range(100):
            sequence = Sequence([1], 9)
            sequence.priority = priority
            router.add(sequence)
        assert len(list(router.place())) == 8


def test_endless_urgent_requests_neither_flood_a_pool_nor_starve_it(tiny, tiny_draft):
    with LLM(tiny, draft_model=tiny_draft, draft_workers=1, target_workers=1, max_num_seqs=2) as llm:
        frontend = frontend_of(llm)
        llm.add_request("patient", ids(5), exactly(6), priority=1)
        llm.step()
        names = map(str, itertools.count())
        while "patient" in frontend.requests:
            while len(frontend.requests) < 60:
                llm.add_request(next(names), ids(5), exactly(1))
            llm.step()
            assert llm.stats()["requests"] < 600
        assert len(frontend.engine.planner.requests) <= frontend.concurrency


def test_a_list_starts_in_the_order_of_its_priorities(tiny):
    priorities = [index * 37 % 100 - 50 for index in range(100)]
    with LLM(tiny, max_num_seqs=1, scheduling_policy="priority") as llm:
        results = llm.generate([ids(3)] * 100, exactly(2), priority=priorities)
    times = [result.metrics.first_token_time for result in results]
    assert [priority for _, priority in sorted(zip(times, priorities, strict=True))] == sorted(priorities)


def test_the_least_urgent_is_preempted_however_old(tiny):
    with LLM(tiny, kv_cache_tokens=128, enable_prefix_caching=False) as llm:
        llm.add_request("old", ids(20), exactly(100), priority=5)
        llm.step()
        llm.add_request("young", ids(20), exactly(100))
        ended = [update.request_id for _ in range(250) for update in llm.step() if update.finished]
        assert ended == ["young", "old"] and llm.stats()["preemptions"] == 1


@pytest.mark.parametrize("options", [{}, {"host_kv_gb": 0.01}, {"draft_model": "ngram"}], ids=str)
def test_no_token_changes(tiny, llm, options):
    prompts, params = mixed_workload()
    with LLM(tiny, kv_cache_tokens=192, max_num_seqs=3, max_num_batched_tokens=24, **options) as crowded:
        requests = []
        for index, each in enumerate(zip(prompts, params, strict=True)):
            crowded.add_request(str(index), *each, priority=-index % 5)
            requests.append(frontend_of(crowded).requests[str(index)])
            for _ in range(4):
                frontend_of(crowded).step()
        while crowded.has_unfinished_requests():
            frontend_of(crowded).step()
        assert crowded.stats()["preemptions"] > 3
    assert_same_results([request.output() for request in requests], llm.generate(prompts, params))


@pytest.mark.parametrize("urgency", [lambda number: 0, lambda number: -number], ids=["steady", "ever more urgent"])
def test_endless_urgent_requests_starve_nobody(tiny, urgency):
    with LLM(tiny, max_num_seqs=2) as llm:
        for priority in (1, 2, 3):
            llm.add_request(f"patient {priority}", ids(5), exactly(6), priority=priority)
        ended = set()
        for number in range(4 * PROMOTED_AFTER):
            for copy in range(2):  # More come than the engine can serve.
                llm.add_request(f"{number} {copy}", ids(5), exactly(3), priority=urgency(number))
            ended |= {update.request_id for update in llm.step() if update.finished}
        assert {"patient 1", "patient 2", "patient 3"} <= ended


def test_urgent_prompts_leave_the_others_an_eighth_of_a_step():
    urgent, decoding, reading = (Sequence([1], 9) for _ in range(3))
    decoding.priority = reading.priority = 1
    assert share_budget({decoding: 1, reading: 500, urgent: 500}, 64) == {urgent: 56, decoding: 1, reading: 7}
    assert share_budget({decoding: 1, reading: 500, urgent: 10}, 64) == {urgent: 10, decoding: 1, reading: 53}


def test_a_more_urgent_request_that_decodes_leaves_the_prompts_in_their_order():
    promoted, urgent, reading = (Sequence([1], 9) for _ in range(3))
    promoted.priority, reading.priority = -1, 1
    assert share_budget({reading: 200, promoted: 1, urgent: 500}, 64) == {promoted: 1, urgent: 55, reading: 8}


def test_a_deadline_ends_a_request_that_runs_or_waits(tiny, monkeypatch):
    with LLM(tiny, max_num_seqs=1) as llm:
        for name, deadline in (("running", 100), ("waiting", 100), ("in time", 300)):
            llm.add_request(name, ids(5) | {"deadline": deadline}, exactly(20))
        assert len(llm.step()) == 1
        monkeypatch.setattr(frontend_of(llm), "now", lambda: time.monotonic() + 200)
        updates = itertools.chain.from_iterable(llm.step() for _ in range(25))
        last = {update.request_id: update.outputs[0] for update in updates}
    reasons = {name: (output.finish_reason, output.stop_reason) for name, output in last.items()}
    assert reasons == {"running": ("abort", "deadline"), "waiting": ("abort", "deadline"), "in time": ("length", None)}


def test_asyncio_callers_have_both(tiny):
    async def run():
        async with AsyncLLM(tiny, max_num_seqs=1) as llm:
            stream = llm.stream(ids(5), exactly(500), "batch", priority=1)
            await anext(stream)
            urgent = await llm.generate(ids(5), exactly(2), priority=-1)
            late = await llm.generate(ids(5) | {"deadline": 1e-6, "priority": 2}, exactly(2))
            assert llm.stats()["preemptions"] == 1
            await stream.aclose()
            return urgent.outputs[0].finish_reason, late.outputs[0].stop_reason

    assert asyncio.run(run()) == ("length", "deadline")


@pytest.mark.parametrize(
    ("fields", "keywords", "cause"),
    [
        ({"priority": "high"}, {}, "priority must be an integer"),
        ({}, {"priority": 0.5}, "priority must be an integer"),
        ({}, {"priority": True}, "priority must be an integer"),
        ({}, {"priority": 10**30}, "priority must be between"),
        ({}, {"priority": [1, 2]}, "2 priorities were given for 1 prompts"),
        ({"deadline": 0}, {}, "deadline"),
        ({"deadline": float("nan")}, {}, "deadline"),
        ({"deadline": 1_800_000_000}, {}, "in seconds from now"),
    ],
)
def test_bad_values_are_named(llm, fields, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(ids(3) | fields, **keywords)


@pytest.mark.parametrize(("flags", "order"), [([], "ba"), (["--metadata-columns", "priority"], "ab")])
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_a_jobs_row_has_a_priority_and_keeps_it_as_metadata(tiny, tmp_path, capfd, name, flags, order):
    rows = [("a", 3), ("b", -1), ("c", "high")]
    lines = [json.dumps({"id": key, "prompt": "x", "priority": priority}) for key, priority in rows]
    table = ["id,prompt,priority", *(f"{key},x,{priority}" for key, priority in rows)]
    (tmp_path / name).write_text("\n".join(table if name == "in.csv" else lines))
    assert Runner(tiny, tmp_path, capfd)("-i", tmp_path / name, "--max-num-seqs=1", *flags) == 0
    results = {row["id"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert "".join(results).replace("c", "") == order
    assert results["c"]["metadata"] == {"priority": "high"} and str(results["a"]["metadata"]["priority"]) == "3"
