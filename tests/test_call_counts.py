"""The host's work for each request, counted as cProfile counts calls, built-in ones included. Nothing is timed."""

import cProfile
import random

from runtime import LLM, SamplingParams
from tests.support import frontend_of
from tests.test_pipeline import write_adapter

BATCH = 128


def count_calls(model, requests, new_tokens, **options):
    """The calls that this thread makes from the first step to the last, and the statistics of those steps."""
    draw, profile = random.Random(0), cProfile.Profile()
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    with LLM(model, max_num_seqs=BATCH, device="cpu", **options) as llm:
        frontend = frontend_of(llm)
        for _ in range(requests):
            frontend.submit(frontend.intake.prepare({"prompt_token_ids": draw.choices(range(250), k=64)}, params))
        with profile:
            while frontend.busy:
                frontend.step()
        return sum(entry.callcount for entry in profile.getstats()), llm.stats()


def test_a_pools_round(tiny):
    """One target, since migrations depend on timing. Those of a second target add up to a tenth."""
    pool = {"draft_workers": 1, "target_workers": 1, "draft_max_num_seqs": BATCH}
    calls, stats = count_calls(tiny, 2 * BATCH, 128, draft_model=tiny, num_speculative_tokens=4, **pool)
    assert calls / stats["rounds"] < 100


def test_a_plain_step(tiny):
    calls, stats = count_calls(tiny, BATCH, 64)
    assert calls / stats["generated_tokens"] < 59


def test_a_pipelines_tick(tiny):
    calls, stats = count_calls(tiny, BATCH, 64, pipeline_parallel_size=2)
    assert calls / stats["generated_tokens"] < 61


def test_a_tick_with_an_adapter(tiny, tmp_path):
    adapter = write_adapter(tmp_path, tiny, 2)
    calls, stats = count_calls(tiny, BATCH, 64, pipeline_parallel_size=2, adapter=adapter, drop_ratio=0)
    assert calls / (stats["ticks"] * BATCH) < 68
