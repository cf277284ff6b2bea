"""The two recipes of docs/architecture.md, "A drafter", each followed for a toy."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from runtime import LLM
from runtime.costs import CostCurve, CostModel
from runtime.engine.config import draft
from runtime.executor.loading import DRAFTERS
from runtime.model.chunk import Drafting, Proposal
from runtime.model.drafters.eagle import EagleStage
from runtime.model.drafters.eagle_config import describe_eagle
from runtime.model.drafters.features import FeatureModel
from runtime.speculation.proposers import HOST_PROPOSERS
from tests.support import (
    assert_same_results,
    loaded_model,
    mixed_workload,
    record_drafts,
    with_whole_rounds,
    write_eagle_head,
)


class RepeatingProposer:
    """Guesses that each sequence repeats its last token."""

    def submit(self, depths):
        self.proposals = {each: Proposal(each.tokens[-1:] * depth, [0.25] * depth) for each, depth in depths.items()}
        return Drafting([], [])

    def collect(self, drafted):
        return self.proposals

    def backlog(self, sequence):
        return 0

    def is_usual(self, work):
        return True

    def forget_prefixes(self):
        pass


def test_a_drafter_on_the_host_is_one_class_and_one_row(tiny, plain_results, monkeypatch):
    monkeypatch.setitem(HOST_PROPOSERS, "repeat", RepeatingProposer)
    drafts = record_drafts(monkeypatch)
    with LLM(tiny, draft_model="repeat", num_speculative_tokens=3) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
    assert len(drafts) > 100 and all(token == before[-1] for before, (token, _) in drafts.items())
    with pytest.raises(ValueError, match="draft workers need a draft model"):
        LLM(tiny, draft_model="repeat", draft_workers=1, target_workers=1)


class BlockModel(FeatureModel):
    """Appends a mask token for each draft after the first, and samples them all from one forward."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.launches = []  # the rows and the greatest depth of each

    def launch(self, drafting):
        pairs = zip(drafting.chunks, drafting.depths, strict=True)
        chunks = [chunk._replace(tokens=[*chunk.tokens, *[0] * (depth - 1)], sampled=depth) for chunk, depth in pairs]
        hidden = self._forward(drafting, dict(enumerate(chunk._replace(sampled=0) for chunk in chunks)), None)
        self.launches.append((len(hidden), max(drafting.depths)))
        samples = self.runner.sample(hidden, chunks, with_probabilities=True)
        owners = [index for index, depth in enumerate(drafting.depths) for _ in range(depth)]
        return torch.cat([samples.tokens, *(each.view(torch.int32) for each in samples.probabilities)]), owners


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_block_drafter_makes_a_rounds_drafts_in_one_forward(tiny, plain_results, tmp_path, monkeypatch, has_graphs):
    monkeypatch.setattr(draft, "describe_eagle", lambda *given: replace(describe_eagle(*given), parallel_drafting=True))
    monkeypatch.setitem(DRAFTERS, "eagle3", partial(BlockModel, EagleStage))
    if has_graphs:
        with_whole_rounds(monkeypatch)
    head = write_eagle_head(tmp_path / "head")
    with LLM(tiny, draft_model=head, num_speculative_tokens=4, max_num_seqs=8, max_num_batched_tokens=32) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        rows, depths = zip(*loaded_model(llm).drafter.launches, strict=True)
        assert loaded_model(llm).rounds is None
    assert max(rows) <= 32 and depths.count(4) > 20


def test_a_block_is_priced_as_one_forward():
    by_rows = CostCurve([(0, 10.0), (100, 110.0)])
    assert CostModel(by_rows).drafting(requests=2, depth=4) == 4 * 12
    assert CostModel(by_rows, parallel_drafting=True).drafting(requests=2, depth=4) == 18
