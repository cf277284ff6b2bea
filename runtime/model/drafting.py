"""A draft model's round: several forwards, each on the draws of the last, with no read-back."""

import torch
from torch import Tensor

from runtime.model.chunk import Chunk, Drafting
from runtime.model.runner import Runner


def run_drafting(runner: Runner, drafting: Drafting) -> Tensor:
    """The drafts, where `drafting.references()` says."""
    drafts = runner.run(drafting.chunks).tokens
    active = list(zip(drafting.chunks, drafting.references(), strict=True))
    for forward in range(1, max(drafting.depths)):
        active = [
            (Chunk([own[forward - 1]], chunk.end, chunk.blocks, 1, chunk.rule), own)
            for chunk, own in active
            if len(own) > forward
        ]
        drafts = torch.cat([runner.run([chunk for chunk, _ in active], drafts).tokens, drafts])
    return drafts
