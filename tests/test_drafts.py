"""What makes drafts cheap, and which of them are believed."""

import random

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.engine.config.draft import draft_config_for
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.kernels import kernels_for
from runtime.model.chunk import Proposal
from runtime.model.decoder import Stage
from runtime.model.drafters.vocabulary import DraftVocabulary
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.sequences.sequence import Sequence
from runtime.speculation.acceptance import AcceptanceEstimator
from runtime.speculation.speculator import Speculator
from tests.support import (
    EOS,
    ROOT,
    VOCAB,
    assert_same_results,
    engine_of,
    mixed_workload,
    script_depths,
    write_checkpoint,
)
from tests.test_pipeline import write_adapter


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_shortlist_has_the_whole_heads_logits_for_its_tokens(tiny, backend, quantization):
    (kernels, device), config = backend, load_config(str(tiny), quantization=quantization)
    stage, hidden = Stage(config, DummyWeights(config, device), kernels), torch.randn(3, 64, device=device)
    whole, vocabulary = stage.logits(hidden), DraftVocabulary(stage, 40, range(VOCAB))
    vocabulary.cover([5, 200, 131, 200, VOCAB + 7])
    covered = [*range(37), 131, 200, EOS]
    logits = stage.logits(hidden)
    assert logits[0].isfinite().nonzero()[:, 0].tolist() == covered
    torch.testing.assert_close(logits[:, covered], whole[:, covered])


def test_a_shortlist_keeps_what_was_read_last(tiny):
    config, cpu, draw = load_config(str(tiny)), torch.device("cpu"), random.Random(0)
    stage = Stage(config, DummyWeights(config, cpu), kernels_for(cpu))
    hidden = torch.randn(1, 64)
    whole, vocabulary = stage.logits(hidden)[0], DraftVocabulary(stage, 20, range(VOCAB))
    for _ in range(50):
        read = draw.choices(range(VOCAB), k=draw.randint(1, 60))
        vocabulary.cover(read)
        logits = stage.logits(hidden)[0]
        covered = logits.isfinite()
        assert covered.sum() == 20 and covered[[*read[-19:], EOS]].all()
        torch.testing.assert_close(logits[covered], whole[covered])


def test_a_reduced_head_draws_on_the_targets_noise(tiny):
    """The model drafts for itself, among tokens that its head has only because they are in the prompt."""
    tokens = list(range(100, 250, 7))
    params = SamplingParams(seed=1, temperature=1.5, max_tokens=60, logit_bias=dict.fromkeys(tokens, 50))
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=4, draft_vocab_size=32) as llm:
        engine_of(llm).speculator.looks_up = False
        llm.generate({"prompt_token_ids": tokens}, params)
        assert llm.stats()["accepted_tokens"] == llm.stats()["draft_tokens"] > 40


@pytest.mark.parametrize(
    "options",
    [
        {"draft_quantization": "int8"},
        {"draft_quantization": "int4", "draft_vocab_size": 150},
        {"draft_vocab_size": 1},
        {"draft_vocab_size": 150, "draft_workers": 1, "target_workers": 1},
    ],
    ids=str,
)
def test_cheap_drafts_change_no_token(tiny, tiny_draft, plain_results, options):
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=3, **options) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert llm.stats()["verified_drafts"] > 0
        described = engine_of(llm).description
    assert ("weights" in described) == ("draft_quantization" in options)
    assert ("a head of" in described) == ("draft_vocab_size" in options)


@pytest.mark.parametrize("shards", [1, 2])
def test_an_adapters_reduced_head_changes_no_token(tiny, plain_results, tmp_path, shards):
    options = {"adapter": write_adapter(tmp_path, tiny, 2, layer=2), "drop_ratio": 0, "draft_vocab_size": 100}
    with LLM(tiny, pipeline_parallel_size=2, tensor_parallel_size=shards, **options) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert llm.stats()["accepted_tokens"] > 0


def test_which_drafts_are_quantised_by_default(tiny):
    def draft_of(model, **options):
        options = EngineOptions(str(model), draft_model=str(model), load_format="dummy", **options)
        return draft_config_for(options, str(model), config_for(options))

    small = ROOT / "bench/models/qwen3-0.6b"
    assert (draft_of(small).weight_type, draft_of(small).covered_tokens) == ("int8", 28 * 15 * 1024 // 8)
    assert draft_of(small, draft_quantization="none").weight_type is None
    assert (draft_of(tiny).weight_type, draft_of(tiny).covered_tokens) == (None, VOCAB)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_quantization": "int8"}, "draft_quantization needs draft_model"),
        ({"draft_vocab_size": 100}, "needs draft_model or adapter"),
        ({"draft_model": "ngram", "draft_vocab_size": 100}, "need a model to draft with"),
        ({"draft_model": "any", "draft_vocab_size": 0}, "draft_vocab_size must be"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        EngineOptions("any", **options)


def estimate(estimator, probability, copied=3, length=4, greedy=True, truth=None):
    """The token and the chance where the drafter says 7. With the `truth`, the estimator learns from it."""
    estimated = estimator.estimate(7, probability, copied, length, greedy)
    if truth is not None:
        estimator.learn({0: estimated}, [truth], range(1))
    return estimated[:2]


def test_lookup_overrules_a_drafter_only_where_it_has_been_right():
    estimator = AcceptanceEstimator()
    assert estimate(estimator, 0.4)[0] == 7 and estimator.overrules_below(4, greedy=True) == 0
    for _ in range(10):
        for probability, truth in ((0.1, 3), (0.4, 3), (0.95, 7)):
            estimate(estimator, probability, truth=truth)
    assert [estimate(estimator, each)[0] for each in (0.1, 0.4, 0.95)] == [3, 3, 7]
    assert estimator.overrules_below(4, greedy=True) == 0.5
    assert estimate(estimator, 0.4, length=2)[0] == 7
    for _ in range(30):
        estimate(estimator, 0.4, truth=7)
    assert estimate(estimator, 0.4)[0] == 7


def test_drafts_end_at_one_that_is_overruled():
    speculator, sequence = Speculator(), Sequence([1, 2, 3, 4, 9, 1], 99)
    for _ in range(10):
        estimate(speculator.estimator, 0.3, length=2, truth=3)
    speculator.join(sequence, Proposal([2, 7, 8], [0.9, 0.3, 0.9]), most=3)
    assert sequence.tokens[sequence.committed :] == [2, 3, 4]  # Lookup goes on where the drafter's 8 stood.
    assert sequence.speculation.draft_tokens == 3


@pytest.mark.parametrize(("drafts", "tail"), [([5, 6, 7], [5, 6, 7]), ([5, 8, 7], [5, 6]), ([5], [5, 6]), ([], [5, 6])])
def test_drafts_follow_forced_tokens_only_if_they_begin_with_them(drafts, tail):
    sequence = Sequence([1, 2], 99)
    Speculator().join(sequence, Proposal(drafts, [0.5] * len(drafts)), most=3, forced=[5, 6])
    assert sequence.tokens[sequence.committed :] == tail
    assert sequence.chances() == [1, 1, 0.5][: len(tail)]


def test_a_confidence_is_corrected_by_its_record():
    estimator, draw = AcceptanceEstimator(), random.Random(0)
    for _ in range(500):
        estimate(estimator, 0.3, copied=None, truth=7 if draw.random() < 0.6 else 0)
    assert estimate(estimator, 0.3, copied=None)[1] == pytest.approx(0.6, abs=0.08)
    assert estimate(estimator, 0.3, copied=None, greedy=False)[1] == 0.3


def test_a_sure_lookup_copies_long_runs_without_the_drafter(tiny, llm, tmp_path, monkeypatch):
    """Every token is forced, so the answer is one long quotation; the draft model knows nothing of it."""
    write_checkpoint(tmp_path, seed=5)
    script_depths(monkeypatch, [3])
    monkeypatch.setattr("runtime.speculation.depth.DepthController.worth_a_row", lambda _, chances, *rest: len(chances))
    prompt, params = {"prompt_token_ids": [9] * 20}, SamplingParams(temperature=0, max_tokens=200, logit_bias={9: 99})
    with LLM(tiny, draft_model=tmp_path) as engine:
        executor, draftings = engine_of(engine).executor, []
        executor.draft = lambda asked, draft=executor.draft: draftings.append(asked) or draft(asked)
        assert_same_results(engine.generate(prompt, params), llm.generate(prompt, params))
        assert engine.stats()["rounds"] <= 13 and len(draftings) <= 16
