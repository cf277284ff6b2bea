"""A drafter on its device: several forwards, each on the draws of the last, with one read-back."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from runtime.model.chunk import Chunk, Drafting, Drafts
from runtime.model.drafters.vocabulary import DraftVocabulary
from runtime.model.runner import Runner
from runtime.model.staging import Download
from runtime.paged_kv.groups import without_copies


class DraftModel:
    """A whole model, which needs only tokens."""

    def __init__(self, runner: Runner, vocabulary: DraftVocabulary | None = None) -> None:
        self.runner, self.vocabulary = runner, vocabulary

    def cover(self, tokens: Iterable[int]) -> None:
        """Lets it draft these tokens."""
        if self.vocabulary:
            self.vocabulary.cover(tokens)

    def _forward(self, drafting: Drafting, chunks: dict[int, Chunk], unread: Tensor | None) -> Tensor:
        """`chunks` are by their place in `drafting`."""
        return self.runner.forward(list(chunks.values()), unread)

    def draft(self, drafting: Drafting) -> Callable[[], list[Drafts]]:
        """The result waits for the device."""
        packed, owners = self.launch(drafting)
        download = Download(packed)
        return lambda: _by_chunk(download.wait(), owners, len(drafting.chunks))

    def launch(self, drafting: Drafting) -> tuple[Tensor, list[int]]:
        """The drafts and then the bits of their probabilities, as int32; and the chunk that each draft is for."""
        self.cover(token for chunk in drafting.chunks for token in chunk.tokens)
        chunks, unread, made = dict(enumerate(drafting.chunks)), None, 0
        owners: list[int] = []
        tokens, probabilities = [], []
        while chunks:
            hidden = self._forward(drafting, chunks, unread)
            samples = self.runner.sample(hidden, list(chunks.values()), unread, rated=True)
            drawing = [(owner, chunk) for owner, chunk in chunks.items() if chunk.sampled]
            owners += [owner for owner, _ in drawing]
            tokens.append(samples.tokens)
            probabilities += [piece.view(torch.int32) for piece in samples.probabilities]
            unread, made = samples.tokens, made + 1
            chunks = {
                owner: _chunk_after(chunk, reference)
                for reference, (owner, chunk) in enumerate(drawing, -len(drawing))
                if drafting.depths[owner] > made
            }
        return torch.cat([*tokens, *probabilities]), owners


def _chunk_after(chunk: Chunk, token: int) -> Chunk:
    other_groups = chunk.other_groups and without_copies(chunk.other_groups)
    return Chunk([token], chunk.end, chunk.blocks, 1, chunk.rule, other_groups=other_groups)


def _by_chunk(packed: Tensor, owners: Sequence[int], chunks: int) -> list[Drafts]:
    tokens = packed[: len(owners)].tolist()
    probabilities = packed[len(owners) :].view(torch.float32).tolist()
    own: list[tuple[list[int], list[float]]] = [([], []) for _ in range(chunks)]
    for owner, token, probability in zip(owners, tokens, probabilities, strict=True):
        own[owner][0].append(token)
        own[owner][1].append(probability)
    return [Drafts(*each) for each in own]
