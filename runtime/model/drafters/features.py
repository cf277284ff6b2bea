"""Drafters that read their target's hidden states.

Each of the target's forwards fuses the streams at a few layers into one vector of features a position. The drafter
reads a token with the features of the position before. Past what the target has seen, its own output stands in.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels import Batch, Kernels, Matrix
from runtime.model.chunk import Chunk, Drafting
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.drafters.vocabulary import DraftVocabulary
from runtime.model.kv_cache import KVCache
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.staging import upload

Fusion = Callable[[Sequence[Tensor]], Tensor]  # from the taps, to [tokens, the drafter's hidden size]


def final_stream(target: Stage) -> Fusion:
    """For a drafter that fuses nothing: its one tap is the target's last stream, under the target's final norm."""
    final_norm = target.final_norm
    assert final_norm is not None
    return lambda taps: target.kernels.rms_norm(taps[0], final_norm)


class FeatureStore:
    """Features by slot. They lie in the target's first cache group, so they are shared and swapped with its KV."""

    def __init__(self, target_cache: KVCache, draft: ModelConfig) -> None:
        self.block_size = target_cache.layout.groups.block_size
        self._size = draft.hidden_size
        self._rows = target_cache.features.view(draft.dtype).movedim(4, 1)  # [blocks, block_size, ...]

    def read(self, slots: Tensor) -> Tensor:
        return self._rows[slots // self.block_size, slots % self.block_size].flatten(1)[:, : self._size]

    def write(self, slots: Tensor, features: Tensor) -> None:
        row_shape = self._rows.shape[2:]
        rows = F.pad(features, (0, row_shape.numel() - self._size)).unflatten(1, row_shape)
        self._rows[slots // self.block_size, slots % self.block_size] = rows


class FeatureWriter:
    """The target's side: `write` follows each of its forwards."""

    def __init__(self, taps: Sequence[Tensor], fuse: Fusion, store: FeatureStore) -> None:
        self._taps, self._fuse, self._store = taps, fuse, store

    def write(self, batch: Batch) -> None:
        slots = batch.slots
        features = self._fuse([tap[: len(slots)] for tap in self._taps])
        # Padding has no slot, and a graph cannot leave rows out. So it repeats a real row.
        rows = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
        self._store.write(slots[rows], features[rows])


class FeatureStage(Stage):
    """Its `forward` is given the tokens' embeddings, and finds their features in the first rows of `features`."""

    calls_only_kernels = False

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, borrowed: Mapping[str, Matrix], most_rows: int
    ) -> None:
        """`borrowed` has the target's tables that the recipe names."""
        assert config.features
        self.recipe, self.borrowed = config.features, borrowed
        super().__init__(config, weights, kernels)
        self.features = self.new_hidden(most_rows).zero_()

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        return self.borrowed.get(name) or super()._load_table(weights, name)

    @property
    def from_the_target(self) -> list[object]:
        """Its weights that come from the target's checkpoint."""
        return list(self.borrowed.values())

    def passed_on(self, hidden: Tensor) -> Tensor:
        """The features that its output stands for."""
        return self._normed(hidden, self.final_norm if self.recipe.norm_output else None)


class FeatureModel(DraftModel):
    def __init__(
        self, stage: FeatureStage, cache: KVCache, store: FeatureStore, vocabulary: DraftVocabulary | None
    ) -> None:
        super().__init__(Runner(stage, cache), vocabulary)
        self.stage, self._store = stage, store

    def take_features(self, slots: Tensor) -> None:
        """For the next forward: those that the target's `slots` hold."""
        self.stage.features[: len(slots)] = self._store.read(slots)

    def pass_on(self, hidden: Tensor) -> None:
        """For the next forward: what the last one's output stands for."""
        self.stage.features[: len(hidden)] = self.stage.passed_on(hidden)

    def _forward(self, drafting: Drafting, chunks: dict[int, Chunk], unread: Tensor | None) -> Tensor:
        """A drawing row's output waits in the target's next slot, which its next forward overwrites."""
        slots = array("i")
        drawing_rows = array("i")
        next_slots = array("i")
        size = self._store.block_size
        for place, chunk in chunks.items():
            blocks = drafting.target_blocks[place]
            positions = range(chunk.start, chunk.end + chunk.sampled)
            slots.extend([blocks[position // size] * size + position % size for position in positions])
            if chunk.sampled:
                next_slots.append(slots.pop())
                drawing_rows.append(len(slots) - 1)
        parts = len(slots), len(drawing_rows), len(next_slots)
        read, drawing, written = upload(slots + drawing_rows + next_slots, self.runner.device).split(parts)
        self.take_features(read)
        hidden = super()._forward(drafting, chunks, unread)
        if drawing_rows:
            self._store.write(written, self.stage.passed_on(hidden[drawing]))
        return hidden
