"""A drafter on its device: several forwards, each on the tokens that the last one sampled, with one read-back.

A new kind of drafter subclasses `DraftModel`, and gets a row in `DRAFTERS` in `executor/loading.py`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.interface import Batch, Kernels
from runtime.model.chunk import Chunk, Drafting, Proposal
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.branches import guess
from runtime.model.drafters.vocabulary import DraftVocabulary, draft_vocabulary_for
from runtime.model.kv_cache import KVCache
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.staging import Download
from runtime.paged_kv.groups import without_copies


class Target(NamedTuple):
    """The target's stage on a drafter's own rank."""

    stage: Stage
    cache: KVCache
    taps: Mapping[int, Tensor]  # by layer. Looking a layer up makes every forward copy that layer's input there


class DraftContext(NamedTuple):
    """All that a drafter loads itself from."""

    config: ModelConfig
    cache: KVCache
    kernels: Kernels
    open_weights: Callable[[ModelConfig], Weights]
    new_runner: Callable[[Stage, KVCache], Runner]
    target_vocab_size: int
    most_rows: int  # in any forward
    target: Target | None  # None in a pool's draft worker


class DraftModel:
    """A whole model as a drafter. It needs nothing of its target but tokens."""

    take_taps: Callable[[Batch], None] | None = None  # what must follow each of the target's forwards

    def __init__(self, runner: Runner, vocabulary: DraftVocabulary | None = None) -> None:
        self.runner = runner
        self.vocabulary = vocabulary

    @classmethod
    def load(cls, context: DraftContext) -> "DraftModel":
        """A draft model with more padding in its vocabulary than its target has samples only the target's tokens."""
        config = context.config
        stage = Stage(config, context.open_weights(config), context.kernels)
        tokens = range(min(config.vocab_size, context.target_vocab_size))
        assert stage.head is not None
        stage.head = stage.kernels.first_outputs(stage.head, len(tokens))
        vocabulary = draft_vocabulary_for(stage, config.covered_tokens, tokens)
        has_values = stage.head.weights.numel() > 0  # An emulated card's head has no rows to keep up to date.
        return cls(context.new_runner(stage, context.cache), vocabulary if has_values else None)

    def target_changed(self, changed: Collection[str]) -> None:
        """Takes up the new values of the target's `changed` tensors, if the drafter has any of those."""

    def cover(self, tokens: Iterable[int]) -> None:
        """Brings these tokens into the draft vocabulary, so that they can be drafted."""
        if self.vocabulary:
            self.vocabulary.cover(tokens)

    def start_round(self, tokens: Tensor, batches: list[Batch], target_batches: Callable[[], list[Batch]]) -> Tensor:
        """The first forward of a whole round. `target_batches` gives the same positions in the target's cache."""
        return self.runner.forward_on_device(tokens, batches)

    def continue_round(self, tokens: Tensor, batches: list[Batch], last_hidden: Tensor) -> Tensor:
        """A later forward of a whole round, on one draft for each sequence."""
        return self.runner.forward_on_device(tokens, batches)

    def _forward(self, drafting: Drafting, chunks: dict[int, Chunk], last_samples: Tensor | None) -> Tensor:
        """One drafting step. `chunks` are keyed by their index in `drafting`."""
        return self.runner.forward(list(chunks.values()), last_samples)

    def draft(self, drafting: Drafting) -> Callable[[], list[Proposal]]:
        """Launches all the steps, and returns a function that waits for each chunk's drafts."""
        packed, owners = self.launch(drafting)
        download = Download(packed)
        return lambda: _by_chunk(download.wait(), owners, drafting.proposals)

    def launch(self, drafting: Drafting) -> tuple[Tensor, list[int]]:
        """Returns an int32 tensor of the drafts and then their probabilities' bits, and each one's proposal."""
        self.cover(token for chunk in drafting.chunks for token in chunk.tokens)
        chunks = dict(enumerate(drafting.chunks))
        depths = list(drafting.depths)  # by owner
        owners: list[int] = []
        tokens: list[Tensor] = []  # by step
        probabilities = []
        while chunks:
            last_samples = tokens[-1] if tokens else None
            hidden = self._forward(drafting, chunks, last_samples)
            sampling = [(owner, chunk) for owner, chunk in chunks.items() if chunk.sampled]
            if drafting.guesses and not tokens:  # Each guess then goes on as a further owner, whose first token it is.
                sampled, chances, branches = guess(self.runner, drafting, hidden)
                sampling = [(owner, chunk) for owner, chunk in sampling if not drafting.guesses[owner].counts]
                sampling += enumerate((branch.before for branch in branches), len(depths))
                depths += [1 + branch.depth for branch in branches]
                pieces = [chances]
            else:
                samples = self.runner.sample(hidden, list(chunks.values()), last_samples, with_probabilities=True)
                sampled, pieces = samples.tokens, samples.probabilities
            owners += [owner for owner, _ in sampling]
            tokens.append(sampled)
            probabilities += [piece.view(torch.int32) for piece in pieces]
            steps = len(tokens)
            chunks = {
                owner: _chunk_after(chunk, placeholder)
                for placeholder, (owner, chunk) in enumerate(sampling, -len(sampling))
                if depths[owner] > steps
            }
        return torch.cat([*tokens, *probabilities]), owners


def _chunk_after(chunk: Chunk, token: int) -> Chunk:
    other_groups = chunk.other_groups and without_copies(chunk.other_groups)
    return Chunk([token], chunk.end, chunk.blocks, 1, chunk.rule, other_groups=other_groups)


def _by_chunk(packed: Tensor, owners: Sequence[int], chunks: int) -> list[Proposal]:
    tokens = packed[: len(owners)].tolist()
    probabilities = packed[len(owners) :].view(torch.float32).tolist()
    own: list[tuple[list[int], list[float]]] = [([], []) for _ in range(chunks)]
    for owner, token, probability in zip(owners, tokens, probabilities, strict=True):
        own[owner][0].append(token)
        own[owner][1].append(probability)
    return [Proposal(*each) for each in own]
