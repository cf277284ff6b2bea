"""The live figures follow the queue while requests run."""

import time

import pytest

from runtime import LLM
from tests.test_fairness import exactly, ids


def figures(llm):
    """The metrics by name, less our prefix and with any reason."""
    named = {}
    for metric in llm.get_metrics():
        name = " ".join([metric.name.removeprefix("outrider_"), metric.labels.get("finished_reason", "")]).strip()
        named[name] = getattr(metric, "value", metric)
    return named


def test_the_figures_move_with_each_step(tiny):
    with LLM(tiny, max_num_seqs=2) as llm:
        for name in "abcde":
            llm.add_request(name, ids(40), exactly(5))
        assert (figures(llm)["num_requests_running"], figures(llm)["num_requests_waiting"]) == (0, 5)
        for _ in range(3):
            llm.step()
        live = figures(llm)
        assert (live["num_requests_running"], live["num_requests_waiting"]) == (2, 3)
        assert live["kv_cache_usage_perc"] > 0 and live["request_success length"] == 0
        assert (live["prefix_cache_queries"], live["prefix_cache_hits"], live["generation_tokens"]) == (80, 32, 5)
        assert live["time_to_first_token_seconds"].count == 2 and live["inter_token_latency_seconds"].count == 3
        time.sleep(0.3)
        llm.abort("e")
        while llm.has_unfinished_requests():
            llm.step()
        last = figures(llm)
    assert last["num_requests_running"] == last["num_requests_waiting"] == last["kv_cache_usage_perc"] == 0
    assert (last["request_success length"], last["request_success abort"], last["generation_tokens"]) == (4, 1, 20)
    queued, first = last["request_queue_time_seconds"], last["time_to_first_token_seconds"]
    assert queued.count == queued.buckets["+Inf"] == 4 and queued.buckets["0.25"] <= 2
    assert 0.6 <= queued.sum < first.sum < last["e2e_request_latency_seconds"].sum


def test_nothing_runs_in_a_closed_engine(tiny):
    with LLM(tiny, max_num_seqs=1) as llm:
        for name in "abc":
            llm.add_request(name, ids(4), exactly(5))
        llm.step()
    assert figures(llm)["num_requests_running"] == figures(llm)["num_requests_waiting"] == 0


@pytest.mark.parametrize("layout", ["pool", "replicas"])
def test_workers_report_their_queue_and_acceptance(tiny, tiny_draft, layout):
    options = {"draft_workers": 1, "target_workers": 1} if layout == "pool" else {"data_parallel_size": 2}
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=2, max_num_seqs=1, **options) as llm:
        for index in range(40):
            llm.add_request(str(index), ids(4, first=index), exactly(8))
        llm.step()
        live = figures(llm)
        assert 0 < live["num_requests_running"] == 40 - live["num_requests_waiting"] < 40
        while llm.has_unfinished_requests():
            llm.step()
        last = figures(llm)
    assert 0 < last["spec_decode_num_accepted_tokens"] < last["spec_decode_num_draft_tokens"]
    assert 0 < last["acceptance"] < 1 and last["request_queue_time_seconds"].count == 40
