"""Drafting ahead. `test_pool_planner.py` has the planner's side of it under shuffled events."""

import time
from contextlib import closing
from unittest.mock import patch

import pytest

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.costs import CostCurve, CostModel
from runtime.engine.config.options import EngineOptions
from runtime.errors import NO_TOKEN
from runtime.executor.commands import Candidate, Follower
from runtime.model.chunk import Chunk, Drafting, Guesses
from runtime.model.runner import computing_on
from runtime.model.sampling.rule import Penalties, SamplingRule
from runtime.pool.chunks import run_of
from runtime.pool.state import PoolState, SideSpec
from runtime.pool.tuning import Tuner
from runtime.sequences.sequence import Sequence
from runtime.speculation.guesses import hit_chance, share_guesses, tokens_per_round_ahead
from tests.families import FAMILIES
from tests.support import (
    assert_same_results,
    constrained_workload,
    engine_of,
    loaded_model,
    mixed_workload,
    write_checkpoint,
)
from tests.test_pool import assert_nothing_leaked

AHEAD = {"draft_workers": 1, "target_workers": 1, "draft_ahead": "on", "num_speculative_tokens": 3}


def run_ahead(model, draft, workload, expected, **options):
    """Returns the share of the verdicts that were guessed."""
    with LLM(model, draft_model=draft, **AHEAD | options) as llm:
        assert_same_results(llm.generate(*workload), expected)
        assert_nothing_leaked(llm)
        stats = llm.stats()
    return stats["ahead_hits"] / (stats["ahead_hits"] + stats["ahead_misses"])


def test_the_tokens_of_plain_decoding(tiny, tiny_draft, llm):
    workload = list(map(list.__add__, mixed_workload(), constrained_workload()))
    assert 0 < run_ahead(tiny, tiny_draft, workload, llm.generate(*workload), target_workers=2, max_num_seqs=3) < 1


@pytest.mark.parametrize(
    "options",
    [
        {"draft_workers": 2, "tensor_parallel_size": 2, "kv_cache_tokens": 256, "max_num_batched_tokens": 24},
        {"pool_residency": "off", "num_speculative_tokens": "auto"},
    ],
    ids=["shards with little room", "no residency"],
)
def test_other_layouts(tiny, tiny_draft, plain_results, options):
    assert run_ahead(tiny, tiny_draft, mixed_workload(), plain_results, **options) > 0


@pytest.mark.parametrize("family", ["gemma 3", "qwen3.5"])
def test_windows_and_recurrent_states_branch(tmp_path, family):
    """The target drafts for itself, so every outcome is the first guess, unless a branch has the wrong state."""
    write_checkpoint(tmp_path, **FAMILIES[family])
    workload = mixed_workload(count=3, new_tokens=60)
    with LLM(tmp_path) as llm:
        expected = llm.generate(*workload)
    with LLM(tmp_path, draft_model=tmp_path, **AHEAD) as llm:
        engine_of(llm).planner.speculator.looks_up = False
        assert_same_results(llm.generate(*workload), expected)
        stats = llm.stats()
    assert stats["accepted_tokens"] == stats["verified_drafts"] and stats["ahead_hits"] > 0


@pytest.mark.parametrize("rule", [SamplingRule(), SamplingRule(7, 1.0, prompt_len=9, penalties=Penalties(1.5, 0.5, 2))])
def test_a_branch_has_the_drafts_that_would_follow_its_verdict(tiny, tiny_draft, rule):
    committed, tail, counts = list(range(30, 44)), [3, 9, 3], [2, 0, 1, 3]  # The tail crosses into a second block.
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=3) as llm:
        drafter = loaded_model(llm).drafter

        def draft(tokens, sampled, depth, **guessing):
            with computing_on(drafter.runner.device):
                return drafter.draft(Drafting([Chunk(tokens, 0, [0, 1], sampled, rule)], [depth], **guessing))()

        _, *branches = draft(committed + tail, 4, 3, guesses=[Guesses(counts, until=20)], spare_blocks=range(2, 20))
        accepted = [count for count, guesses in enumerate(counts) for _ in range(guesses)]
        assert [len(branch.tokens) for branch in branches] == [4, 4, 4, 3, 3, 3]  # The last have no room for more.
        assert len({(count, branch.tokens[0]) for count, branch in zip(accepted, branches, strict=True)}) == 6
        for count, (tokens, probabilities) in zip(accepted, branches, strict=True):
            (after,) = draft([*committed, *tail[:count], tokens[0]], 1, len(tokens) - 1)
            assert after.tokens == tokens[1:] and after.probabilities == pytest.approx(probabilities[1:], abs=1e-5)
        assert draft(committed + tail, 1, 1)[0].tokens == branches[3].tokens[:1]
        (own,) = draft(committed, 1, 1)[0].tokens
        _, runner_up = draft([*committed, own], 2, 1, guesses=[Guesses([1, 0], 20)], spare_blocks=[2])
        assert runner_up.tokens[0] != own


def test_a_hit_reaches_the_target_before_its_verdict():
    """The clock is slowed so far that no host is late."""
    options = {"device": "emulated:h100", "load_format": "dummy", "max_model_len": 64}
    params = SamplingParams(max_tokens=16, seed=1, frequency_penalty=1)
    prompts = [{"prompt_token_ids": [index]} for index in range(2)]
    with LLM("qwen3-32b", **options) as llm:
        expected = llm.generate(prompts, params)
    runs = []
    with (
        LLM("qwen3-32b", draft_model="qwen3-0.6b", emulated_slowdown=4, max_num_seqs=2, **options | AHEAD) as llm,
        patch("runtime.pool.engine.run_of", lambda batch: runs.append(run_of(batch)) or runs[-1]),
    ):
        assert_same_results(llm.generate(prompts, params), expected)
        stats = llm.stats()
    assert stats["ahead_hits"] > stats["ahead_late"] and any(each.candidates for run in runs for each in run.followers)


def test_a_slow_caller_reads_one_round_at_a_time():
    """The caller is away while a queued batch ends too, so that two verdicts for one sequence are waiting."""
    pool = {"draft_model": "qwen3-0.6b", "scripted_acceptance": 1.0, "max_model_len": 64} | AHEAD
    options = EngineOptions("qwen3-32b", device="emulated:h100", load_format="dummy", emulated_slowdown=3, **pool)
    with closing(Frontend(options)) as frontend:
        (target,) = frontend.engine.planner.state.workers[1]
        frontend.submit(request := frontend.intake.prepare({"prompt_token_ids": [1]}, SamplingParams(max_tokens=13)))
        gains, were_queued = [], 0
        while frontend.busy:
            if any(batch.followers for batch in target.batches):
                were_queued += 1
                time.sleep(0.3)
            if frontend.step():
                gains.append(len(request.output(only_new=True).outputs[0].token_ids))
    assert were_queued and gains == [1, 4, 4, 4]


@pytest.mark.parametrize(
    ("sampled", "until", "expected"),
    [
        ([5, 6, 7], 99, (13, [7, 1, 2])),
        ([5, 6, 7], 15, (13, [7, 1])),
        ([5, 6, 7], 13, None),
        ([5, 7, 7], 99, (12, [7])),
        ([8, 6, 7], 99, (11, [8, 3, 4])),
        ([5, NO_TOKEN, 7], 99, None),
    ],
)
def test_a_followers_chunk(sampled, until, expected):
    follower = Follower(0, [0], until, [Candidate(13, [7, 1, 2]), Candidate(11, [8, 3, 4]), Candidate(11, [7, 0, 0])])
    chunk = follower.chunk_after(Chunk([2, 4, 5, 6], 9, [0], sampled=3), sampled)
    assert (chunk and (chunk.start, chunk.tokens)) == expected


def test_guesses_go_where_drafts_are_unsure():
    assert share_guesses([[1.0, 0.2], [1.0, 1.0]], 0.7, 6) == [[0, 3, 1], [0, 0, 2]]
    assert share_guesses([[]], 0.7, 99) == [[8]]
    assert hit_chance(0.72, 4, 40) == pytest.approx(0.81, abs=0.01)  # as SmolLM2-135M has for 1.7B, with 8 a position
    assert 1 < tokens_per_round_ahead(0.72, 4, 2) < tokens_per_round_ahead(0.72, 4, 32) < 2.88


def test_auto_guesses_less_under_load_and_then_not_at_all():
    def spec(seconds, rows):  # bound by its weights up to that many rows
        return SideSpec(
            CostModel(CostCurve([(1, seconds), (rows, seconds), (2 * rows, 2 * seconds)])), 1, 1, None, 256, 1, 1
        )

    def guesses(requests, draft_ahead):
        state = PoolState([spec(0.001, 32), spec(0.007, 256)], [[None], [None]], 2048, 7, True)
        Tuner(state, True, draft_ahead).retune_for_load([Sequence([0] * 64, 99)] * requests)
        return state.num_guesses

    light, medium, heavy = (guesses(requests, "auto") for requests in (1, 12, 300))
    assert light > medium > heavy == 0 and guesses(300, "on") > 0 and guesses(1, "off") == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_ahead": "on"}, "draft_ahead needs draft_workers"),
        (AHEAD | {"draft_ahead": True}, "must be one of auto, on, off"),
        (AHEAD | {"pool_policy": "paired"}, "pool_policy cannot be paired"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause), closing(Frontend(EngineOptions("m", draft_model="d", **options))):
        pass
