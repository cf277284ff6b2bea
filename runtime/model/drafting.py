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
        active = [(_after(chunk, own[forward - 1]), own) for chunk, own in active if len(own) > forward]
        drafts = torch.cat([runner.run([chunk for chunk, _ in active], drafts).tokens, drafts])
    return drafts


def _after(chunk: Chunk, token: int) -> Chunk:
    history = [*chunk.history, *chunk.tokens] if chunk.rule.penalised else ()
    return Chunk([token], chunk.end, chunk.blocks, 1, chunk.rule, history)
