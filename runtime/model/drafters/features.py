"""Drafters that read their target's hidden states.

After each of the target's forwards, the hidden states at a few layers are fused into one vector of features for each
position. The drafter reads a token together with the features of the position before. Beyond what the target has
computed, the drafter's own output stands in for them.
"""

from array import array
from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import Batch, Matrix
from runtime.model.chunk import Chunk, Drafting
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage, load_table
from runtime.model.drafters.draft_model import DraftContext, DraftModel
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.kv_cache import KVCache
from runtime.model.loading.checkpoint import EMBEDDING, HEAD
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.sharding import ShardedStage
from runtime.model.staging import upload
from runtime.model.weight_updates.in_place import load_in_place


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


class FeatureStage(Stage):
    """A stage whose `_layer_inputs` joins the tokens' embeddings to the first rows of `features`."""

    calls_only_kernels = False
    target_tensors: tuple[str, ...] = (EMBEDDING, HEAD)  # the prefixes of the target's tensors that it may read

    def __init__(self, context: DraftContext) -> None:
        assert context.config.features and context.target
        self.recipe = context.config.features
        self._target = context.target.stage
        self._open_weights = context.open_weights
        self.from_the_target: list[object] = []  # its weights that come from the target's checkpoint
        weights = context.open_weights(context.config)
        super().__init__(context.config, weights, context.kernels)
        self.features = self.new_hidden(context.most_rows).zero_()
        self._load_own_weights(weights)

    def _load_own_weights(self, weights: Weights) -> None:
        """Loads whatever the drafter has beyond a decoder's layers and tables."""

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        if name not in self.recipe.borrowed_tables:
            return super()._load_table(weights, name)
        target = self._target
        table = target.embedding if name == EMBEDDING else target.head
        if table is None or isinstance(target, ShardedStage):  # The drafter has no shards, so it needs a whole copy.
            config = target.whole_config
            tensors = Tensors(config, self._open_weights(config))
            table = load_table(tensors, EMBEDDING if config.tied_head else name, self.kernels)
        self.from_the_target.append(table)
        return table

    def fuse(self, taps: Sequence[Tensor]) -> Tensor:
        """Makes features of the target's hidden states. By default they are its output, under its final norm."""
        return self._normed(taps[0], self._target.final_norm)

    def output_features(self, hidden: Tensor) -> Tensor:
        """The features that the drafter's own output stands for."""
        return self._normed(hidden, self.final_norm if self.recipe.norm_output else None)


class FeatureModel(DraftModel):
    def __init__(self, stage_type: type[FeatureStage], context: DraftContext) -> None:
        assert context.target
        config = context.config
        self._context = context
        self._stage = stage_type(context)
        self._store = FeatureStore(context.target.cache, config)
        self._taps = [context.target.taps[layer] for layer in self._stage.recipe.taps]
        vocabulary = draft_vocabulary_for(self._stage, config.covered_tokens, range(config.head_outputs))
        super().__init__(context.new_runner(self._stage, context.cache), vocabulary)

    def target_changed(self, changed: Collection[str]) -> None:
        if any(name.startswith(self._stage.target_tensors) for name in changed):
            load_in_place(self._stage.from_the_target, type(self._stage)(self._context).from_the_target)
            if self.vocabulary:
                self.vocabulary.refresh()

    def take_taps(self, batch: Batch) -> None:
        """Stores the features of the rows that the target has just computed."""
        slots = batch.slots
        features = self._stage.fuse([tap[: len(slots)] for tap in self._taps])
        # Padding has no slot, and a graph cannot leave rows out. So each row of padding repeats a real row.
        rows = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
        self._store.write(slots[rows], features[rows])

    def start_round(self, tokens: Tensor, batches: list[Batch], target_batches: Callable[[], list[Batch]]) -> Tensor:
        self._stage.features[: len(tokens)] = self._store.read(target_batches()[0].slots)
        return self.runner.forward_on_device(tokens, batches)

    def continue_round(self, tokens: Tensor, batches: list[Batch], last_hidden: Tensor) -> Tensor:
        self._stage.features[: len(tokens)] = self._stage.output_features(last_hidden)
        return self.runner.forward_on_device(tokens, batches)

    def _forward(self, drafting: Drafting, chunks: dict[int, Chunk], last_samples: Tensor | None) -> Tensor:
        """The output of a row that samples waits in the target's next slot, which the target will overwrite."""
        slots = array("i")
        sampling_rows = array("i")
        next_slots = array("i")
        size = self._store.block_size
        for index, chunk in chunks.items():
            blocks = drafting.target_blocks[index]
            positions = range(chunk.start, chunk.end + chunk.sampled)
            slots.extend([blocks[position // size] * size + position % size for position in positions])
            if chunk.sampled:
                next_slots.append(slots.pop())
                sampling_rows.append(len(slots) - 1)
        parts = len(slots), len(sampling_rows), len(next_slots)
        read, sampling, written = upload(slots + sampling_rows + next_slots, self.runner.device).split(parts)
        self._stage.features[: len(slots)] = self._store.read(read)
        hidden = super()._forward(drafting, chunks, last_samples)
        if sampling_rows:
            self._store.write(written, self._stage.output_features(hidden[sampling]))
        return hidden
