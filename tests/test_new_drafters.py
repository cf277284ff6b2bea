"""The recipe of docs/architecture.md for a drafter on the host, followed for a toy."""

import pytest

from runtime import LLM
from runtime.model.chunk import Drafting, Proposal
from runtime.speculation.proposers import HOST_PROPOSERS
from tests.support import (
    assert_same_results,
    mixed_workload,
    record_drafts,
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
