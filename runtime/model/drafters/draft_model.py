"""A drafter on its device: several forwards, each on the tokens that the last one sampled, with one read-back.

A new kind of drafter subclasses `DraftModel`, and gets a row in `DRAFTERS` in `executor/loading.py`.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.interface import Batch, Kernels
from runtime.model.chunk import Chunk, Drafting, Proposal
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.branches import guess
from runtime.model.drafters.features import FeatureStore
from runtime.model.drafters.vocabulary import DraftVocabulary, draft_vocabulary_for
from runtime.model.kv_cache import KVCache
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.staging import Download
from runtime.paged_kv.groups import without_copies

RoundTables = Callable[[Tensor, int], list[Batch]]  # a cache's batches for that many positions from each start


class Target(NamedTuple):
    """What a drafter has of its target."""

    config: ModelConfig
    stage: Stage | None  # The target's stage is on the drafter's own rank. A pool's draft worker has none.
    features: FeatureStore | None  # A head has this store, unless a pipeline's last stage holds the features.


class DraftContext(NamedTuple):
    """All that a drafter loads itself from."""

    config: ModelConfig
    cache: KVCache
    kernels: Kernels
    open_weights: Callable[[ModelConfig], Weights]
    new_runner: Callable[[Stage, KVCache], Runner]
    most_rows: int  # the most rows in any forward
    target: Target


class DraftModel:
    """A whole model as a drafter. It needs nothing of its target but tokens."""

    def __init__(self, runner: Runner, vocabulary: DraftVocabulary | None = None) -> None:
        self.runner = runner
        assert runner.stage.head is not None
        has_values = runner.stage.head.weights.numel() > 0  # An emulated card's head has no rows to keep up to date.
        self.vocabulary = vocabulary if has_values else None

    @classmethod
    def load(cls, context: DraftContext) -> "DraftModel":
        """A draft model with more padding in its vocabulary than its target has samples only the target's tokens."""
        config = context.config
        stage = Stage(config, context.open_weights(config), context.kernels)
        tokens = range(min(config.vocab_size, context.target.config.vocab_size))
        assert stage.head is not None
        stage.head = stage.kernels.first_outputs(stage.head, len(tokens))
        vocabulary = draft_vocabulary_for(stage, config.covered_tokens, tokens)
        return cls(context.new_runner(stage, context.cache), vocabulary)

    def target_changed(self, changed: Collection[str]) -> None:
        """Loads the new values of the target's `changed` tensors, if the drafter has any of those."""

    def cover(self, tokens: Iterable[int]) -> None:
        """Brings these tokens into the draft vocabulary, so that they can be drafted."""
        if self.vocabulary:
            self.vocabulary.cover(tokens)

    def warm_up_forward(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        """Launches every kernel that drafting does, on made-up rows."""
        return self.runner.forward(chunks, hidden=hidden)

    def start_round(self, tokens: Tensor, start: Tensor, tables: RoundTables, target_tables: RoundTables) -> Tensor:
        """A whole round's first forward, which reads `tokens`, [sequences, reading], from each one's `start`.

        Returns the stream of the rows from which drafts are sampled, [sequences, drafts, hidden_size].
        """
        hidden = self.runner.forward_on_device(tokens.flatten(), tables(start, tokens.shape[1]))
        return hidden.unflatten(0, tokens.shape)[:, -1:]

    def continue_round(self, tokens: Tensor, batches: list[Batch], last_hidden: Tensor) -> Tensor:
        """A later forward of a whole round, on one draft for each sequence."""
        return self.runner.forward_on_device(tokens, batches)

    def _forward(self, drafting: Drafting, chunks: list[Chunk], last_samples: Tensor | None) -> Tensor:
        """One drafting step. The first has no `last_samples`."""
        return self.runner.forward(chunks, last_samples)

    def draft(self, drafting: Drafting) -> Callable[[], list[Proposal]]:
        """Launches all the steps, and returns a function that waits for each chunk's drafts."""
        packed, owners = self.launch(drafting)
        download = Download(packed)
        return lambda: _proposals(download.wait(), owners, drafting.proposals)

    def launch(self, drafting: Drafting) -> tuple[Tensor, list[int]]:
        """Returns an int32 tensor of the drafts and then their probabilities' bits, and each draft's owner.

        A draft's owner is the index of the proposal that it belongs to.
        """
        self.cover(token for chunk in drafting.chunks for token in chunk.tokens)
        chunks = dict(enumerate(drafting.chunks))  # the next step's, by owner
        depths = list(drafting.depths)  # by owner
        owners: list[int] = []
        tokens: list[Tensor] = []  # by step
        probabilities = []
        while chunks:
            last_samples = tokens[-1] if tokens else None
            hidden = self._forward(drafting, list(chunks.values()), last_samples)
            sampling = [(owner, chunk) for owner, chunk in chunks.items() if chunk.sampled]
            if drafting.guesses and not tokens:  # Each guess then goes on as a further owner, whose first token it is.
                sampled, first_probabilities, branches = guess(self.runner, drafting, hidden)
                sampling = [(owner, chunk) for owner, chunk in sampling if not drafting.guesses[owner].counts]
                sampling += enumerate((branch.before for branch in branches), len(depths))
                depths += [1 + branch.depth for branch in branches]
                pieces = [first_probabilities]
            else:
                samples = self.runner.sample(hidden, list(chunks.values()), last_samples, with_probabilities=True)
                sampled, pieces = samples.tokens, samples.probabilities
            owners += [owner for owner, _ in sampling]
            tokens.append(sampled)
            probabilities += [piece.view(torch.int32) for piece in pieces]
            steps = len(tokens)
            # The next step reads each new draft from the device, by its negative index.
            chunks = {
                owner: _chunk_after(chunk, placeholder)
                for placeholder, (owner, chunk) in enumerate(sampling, -len(sampling))
                if depths[owner] > steps
            }
        return torch.cat([*tokens, *probabilities]), owners


def _chunk_after(chunk: Chunk, token: int) -> Chunk:
    other_groups = chunk.other_groups and without_copies(chunk.other_groups)
    return Chunk([token], chunk.end, chunk.blocks, 1, chunk.rule, other_groups=other_groups)


def _proposals(packed: Tensor, owners: Sequence[int], count: int) -> list[Proposal]:
    """Sorts what `DraftModel.launch` returned into `count` proposals."""
    tokens = packed[: len(owners)].tolist()
    probabilities = packed[len(owners) :].view(torch.float32).tolist()
    by_owner: list[tuple[list[int], list[float]]] = [([], []) for _ in range(count)]
    for owner, token, probability in zip(owners, tokens, probabilities, strict=True):
        own_tokens, own_probabilities = by_owner[owner]
        own_tokens.append(token)
        own_probabilities.append(probability)
    return [Proposal(*each) for each in by_owner]
