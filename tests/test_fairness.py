"""One request does not hold up the others, in any mode."""

import shutil

import pytest

from runtime import LLM, SamplingParams
from runtime.sequences.sequence import Sequence
from tests.support import assert_same_results, edit_json, engine_of, frontend_of

MODES = {"one device": {}, "overlapped": {}, "pipeline": {"pipeline_parallel_size": 2}}


def exactly(tokens, **fields):
    return SamplingParams(seed=0, max_tokens=tokens, ignore_eos=True, **fields)


def ids(length, first=0):
    return {"prompt_token_ids": [first, *(index % 251 for index in range(length - 1))]}


@pytest.fixture(scope="module")
def roomy(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("roomy") / "model")
    edit_json(folder / "config.json", max_position_embeddings=8192)
    return folder


def start(model, mode, **options):
    llm = LLM(model, **MODES[mode], **options)
    engine_of(llm).overlap = mode == "overlapped"
    return llm


def steps_until_a_token(llm, request_id):
    for step in range(1, 1000):
        if any(update.request_id == request_id and update.outputs[0].token_ids for update in llm.step()):
            return step
    raise AssertionError("it never came")


def test_samples_that_wait_for_a_prefix_do_not_block_the_queue(tiny):
    with LLM(tiny) as llm:
        for index in range(128):
            llm.add_request(str(index), ids(20, first=index), exactly(8, n=2))
        steps = 0
        while llm.has_unfinished_requests():
            llm.step()
            steps += 1
    assert steps < 25


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("long_ones", "n"), [(1, 1), (2, 2), (2, 200)])
def test_a_short_prompt_passes_a_long_one(roomy, mode, long_ones, n):
    with start(roomy, mode, max_num_batched_tokens=256) as llm:
        for index in range(long_ones):
            llm.add_request(f"long {index}", ids(6000), exactly(1, n=n))
        llm.step()
        llm.add_request("short", ids(20, first=9), exactly(4))
        assert steps_until_a_token(llm, "short") <= 3


def test_short_prompts_do_not_starve_a_long_one(roomy):
    with LLM(roomy, max_num_batched_tokens=256, enable_prefix_caching=False) as llm:
        llm.add_request("long", ids(6000), exactly(1))
        for index in range(200):
            llm.add_request(str(index), ids(100), exactly(1))
        assert steps_until_a_token(llm, "long") <= 6000 // 128 + 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 1024}], ids=str)
def test_a_thousand_samples_make_way(tiny, llm, mode, options):
    with start(tiny, mode, **options) as crowded:
        crowded.add_request("many", ids(20), exactly(40, n=1000))
        for _ in range(4):
            crowded.step()
        crowded.add_request("short", ids(40, first=9), exactly(4))
        assert steps_until_a_token(crowded, "short") <= 3 + (mode == "pipeline")
        request = frontend_of(crowded).requests["many"]
        while not request.samples[127].sequence.finish_reason:
            crowded.step()
        tokens = [output.token_ids for output in request.output().outputs[:128]]
    assert tokens == [output.token_ids for output in llm.generate(ids(20), exactly(40, n=128))[0].outputs]


@pytest.mark.parametrize(
    ("tokens", "options"),
    [(1, {"enable_prefix_caching": False, "max_num_batched_tokens": 256}), (100, {"kv_cache_tokens": 1024})],
    ids=["by the budget", "by the cache"],
)
def test_a_thousand_samples_that_are_held_to_a_few_seats(tiny, tokens, options):
    with LLM(tiny, **options) as llm:
        llm.add_request("many", ids(100), exactly(tokens, n=1000))
        for _ in range(60):
            llm.step()
        llm.add_request("short", ids(100, first=9), exactly(4))
        assert steps_until_a_token(llm, "short") <= 3


@pytest.mark.parametrize("options", [{"max_num_seqs": 4}, {"host_kv_gb": 0.003}], ids=str)
def test_a_thousand_samples_make_way_in_a_pool(tiny, tiny_draft, options):
    with LLM(tiny, draft_model=tiny_draft, draft_workers=1, target_workers=1, **options) as llm:
        llm.add_request("many", ids(20), exactly(200, n=1000))
        steps_until_a_token(llm, "many")
        llm.add_request("short", ids(300, first=9), exactly(4))
        steps_until_a_token(llm, "short")
        assert llm.stats()["generated_tokens"] <= 4  # no sample had to finish first


@pytest.mark.parametrize("pooled", [False, True])
def test_an_abort_does_not_search_the_queue(tiny, tiny_draft, monkeypatch, pooled):
    comparisons = []
    monkeypatch.setattr(Sequence, "__eq__", lambda *pair: comparisons.append(1) or pair[0] is pair[1], raising=False)
    options = {"draft_model": tiny_draft, "draft_workers": 1, "target_workers": 1} if pooled else {}
    with LLM(tiny, **options) as llm:
        for index in range(1000):
            llm.add_request(str(index), ids(3))
        for index in reversed(range(1000)):
            llm.abort(str(index))
        assert len(llm.step()) == 1000 > len(comparisons)


@pytest.mark.parametrize("pooled", [False, True])
def test_requests_with_no_limit_share_a_small_host_store(tiny, tiny_draft, llm, pooled):
    """The store holds 1,200 tokens, and each request runs to the context's 512."""
    options = {"host_kv_gb": 1200 * 1024 * (1 + pooled) / 2**30}
    if pooled:
        options |= {"draft_model": tiny_draft, "draft_workers": 1, "target_workers": 2, "num_speculative_tokens": 3}
    prompts, params = [ids(5, first=index) for index in range(4)], exactly(None)
    with LLM(tiny, **options) as small:
        results = small.generate(prompts, params)
        assert small.stats()["preemptions"] > 0 or not pooled
    assert_same_results(results, llm.generate(prompts, params))
    times = [result.metrics for result in results]
    assert max(each.first_token_time for each in times) < min(each.finished_time for each in times)
