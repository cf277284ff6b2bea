"""Whole rounds, which a GPU runs as one graph. Here their Python runs on the CPU's kernels, or an emulated card's."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runtime import LLM, SamplingParams
from runtime.executor.commands import ProfileRun, Round
from runtime.executor.emulated import roofline
from runtime.executor.emulated.clock import Clock
from runtime.model.chunk import Chunk, RoundRow
from runtime.model.sampling.rule import SamplingRule
from runtime.model.sampling.sampler import noise_key, noise_keys
from runtime.speculation.acceptance import AcceptanceEstimator
from tests.support import (
    assert_same_drafts,
    assert_same_results,
    engine_of,
    hot_workload,
    loaded_model,
    mixed_workload,
    record_drafts,
    script_depths,
    with_whole_rounds,
    write_dflash_head,
)


def rounds_of(llm):
    """A list that gets each whole round."""
    executor, rounds = engine_of(llm).executor, []

    def submit(command, submit=executor.submit):
        rounds.extend([command] if isinstance(command, Round) else [])
        submit(command)

    executor.submit = submit
    return rounds


def follows(round):
    return any(row.earlier_row >= 0 for row in round.rows)


def test_a_device_makes_the_hosts_noise_keys():
    draw = random.Random(0)
    seeds, positions = [draw.getrandbits(64) for _ in range(200)], [draw.getrandbits(20) for _ in range(200)]
    keys = noise_keys(torch.tensor(seeds, dtype=torch.uint64).view(torch.int64), torch.tensor(positions))
    assert keys.view(torch.uint64).tolist() == list(map(noise_key, seeds, positions))


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 3, "block_size": 4}, {"max_model_len": 102}], ids=str)
def test_they_make_the_drafts_and_tokens_of_rounds_in_parts(tiny, tiny_draft, monkeypatch, options):
    with LLM(tiny, **options) as plain:
        expected_results = plain.generate(*hot_workload())
    drafts, options = record_drafts(monkeypatch), options | {"draft_model": tiny_draft, "num_speculative_tokens": 3}
    with LLM(tiny, **options) as in_parts:
        in_parts.generate(*hot_workload())
    expected_drafts = dict(drafts)
    drafts.clear()
    with_whole_rounds(monkeypatch)
    with LLM(tiny, **options) as whole:
        rounds = rounds_of(whole)
        assert_same_results(whole.generate(*hot_workload()), expected_results)
        assert "whole rounds for up to" in engine_of(whole).description
        assert whole.stats()["accepted_tokens"] == in_parts.stats()["accepted_tokens"] > 50
        assert engine_of(whole).kv_usage == 0
    assert_same_drafts(drafts, expected_drafts)
    assert sum(map(follows, rounds)) >= 5


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("options", [{"max_num_seqs": 2}, {"kv_cache_tokens": 160, "block_size": 4}], ids=str)
def test_they_take_turns_with_every_other_kind_of_step(tiny, tiny_draft, llm, monkeypatch, options, overlap):
    script_depths(monkeypatch, [3, 7, 1, 2, 5, 0, 0, 4, 4], probes=[None] * 6 + [2])
    with_whole_rounds(monkeypatch)
    prompts, params = (mixed + hot for hot, mixed in zip(hot_workload(), mixed_workload(), strict=True))
    with LLM(tiny, draft_model=tiny_draft, draft_vocab_size=200, **options) as whole:
        engine_of(whole).overlap, rounds = overlap, rounds_of(whole)
        assert_same_results(whole.generate(prompts, params), llm.generate(prompts, params))
    assert len({each.depth for each in rounds}) > 1


def test_a_sequence_may_end_while_its_next_round_runs(tiny, llm, monkeypatch):
    """Its blocks go to the next request, and to the prefix cache, with that round still to write to them."""
    with_whole_rounds(monkeypatch)
    prompts, params = hot_workload(count=8, new_tokens=60)
    params = [replace(each, stop_token_ids=list(range(0, 256, 23)), stop=["a", "b"]) for each in params]
    expected = llm.generate(prompts, params)
    longer = [{"prompt_token_ids": each.prompt_token_ids + each.outputs[0].token_ids} for each in expected]
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=4, max_num_seqs=2, block_size=2) as whole:
        rounds = rounds_of(whole)
        assert_same_results(whole.generate(prompts, params), expected)
        assert_same_results(whole.generate(longer, params), llm.generate(longer, params))
    assert any(map(follows, rounds))


def test_hints_overrule_drafts_for_as_long_as_they_come_true(tiny, monkeypatch):
    with_whole_rounds(monkeypatch)
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=3) as llm, torch.inference_mode():
        loaded_model(llm).runner.forward([Chunk([5], 0, [0])])

        def run(**fields):
            row = RoundRow(2, [5, 6], -1, [0], [0], SamplingRule())
            return loaded_model(llm).rounds.launch([row._replace(**fields)], 3)()[0]

        truth = run().sampled + run(earlier_row=0).sampled
        overruled = run(hints=[9, 8, 7], overrules_below=1.0)
        assert overruled.drafts == [9, 8, 7] and overruled.own_drafts.tokens[0] == truth[0] != 9
        least = min(run().own_drafts.probabilities)
        assert run(hints=[9, 8, 7], overrules_below=least).drafts == truth[:3]
        assert run(earlier_row=0, hints=[*truth[:4], 9, 8, 7], overrules_below=1.0).drafts == [9, 8, 7]
        run()
        assert run(earlier_row=0, hints=[*truth[:3], 1, 9, 8, 7], overrules_below=1.0).drafts == truth[4:7]


def test_a_lookup_that_always_overrules_changes_no_token(tiny, tiny_draft, llm, monkeypatch):
    with_whole_rounds(monkeypatch)
    monkeypatch.setattr(AcceptanceEstimator, "overrules_below", lambda *_: 1.0)
    prompts, params = hot_workload()[0], SamplingParams(temperature=0, max_tokens=150)
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=3) as whole:
        rounds = rounds_of(whole)
        assert_same_results(whole.generate(prompts, params), llm.generate(prompts, params))
    assert any(row.hints for each in rounds for row in each.rows)


def test_on_an_emulated_card(tiny):
    card = {"device": "emulated:h100", "load_format": "dummy"}
    with LLM(tiny, **card) as plain, LLM(tiny, draft_model=tiny, num_speculative_tokens=4, **card) as whole:
        rounds = rounds_of(whole)
        assert_same_results(whole.generate(*hot_workload()), plain.generate(*hot_workload()))
        assert whole.stats()["accepted_tokens"] / whole.stats()["verified_drafts"] == pytest.approx(0.7, abs=0.1)
    assert any(map(follows, rounds))


class KernelCounter(TorchDispatchMode):
    kernels = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.kernels += not function.is_view
        return function(*arguments, **keywords or {})


@torch.inference_mode()
def kernels_between_forwards(llm, depth):
    rounds, tokens, probabilities = loaded_model(llm).rounds, torch.zeros(99, dtype=torch.int32), torch.zeros(99)
    for runner in (rounds._target, rounds._drafter.runner):
        runner.forward_on_device, runner.stage.logits = lambda ids, batch: ids[:, None], lambda hidden: hidden
        runner.stage.sample = lambda logits, *_: tokens[: len(logits)]
        runner.stage.sample_drafts = lambda logits, _: (tokens[: len(logits)], probabilities[: len(logits)])
    with KernelCounter() as counter:
        rounds._run(1, depth)
    return counter.kernels


@pytest.mark.parametrize("depth", [1, 5])
def test_an_emulated_card_is_charged_for_the_kernels_between_forwards(tiny, monkeypatch, depth):
    with_whole_rounds(monkeypatch)
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=depth) as llm:
        assert kernels_between_forwards(llm, depth) == roofline.ROUND_KERNELS + depth * roofline.ROUND_KERNELS_A_DRAFT


def test_and_for_those_around_a_block(tiny, tmp_path, monkeypatch):
    with_whole_rounds(monkeypatch)
    with LLM(tiny, draft_model=write_dflash_head(tmp_path), num_speculative_tokens=5) as llm:
        loaded_model(llm).drafter._store_context = lambda *_: None
        assert kernels_between_forwards(llm, 5) == roofline.ROUND_KERNELS + roofline.ROUND_KERNELS_A_BLOCK


def test_rows_beyond_the_most_sequences_are_timed_in_graphs(tiny, monkeypatch):
    with LLM(tiny, draft_model=tiny, device="emulated:h100", load_format="dummy", max_num_seqs=2) as llm:
        launches = {}
        for rows in (2, 8):
            monkeypatch.setattr(Clock, "spend_launching", launches.setdefault(rows, []).append)
            engine_of(llm).executor.submit(ProfileRun(0, rows))
    assert launches[8] == launches[2]
