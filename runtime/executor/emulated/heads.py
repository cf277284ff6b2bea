"""What an emulated card runs in a head's place.

A position's features are the target's context there, and they go wherever real ones would. So a head drafts at the
scripted acceptance only if it is given the right features, and otherwise none of its drafts is accepted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from runtime.executor.emulated.roofline import Cost
from runtime.executor.emulated.stage import CONTEXT, TOKEN, EmulatedStage, Words, hashes_of, term_of
from runtime.kernels.interface import Batch
from runtime.model.drafters.dflash import DFlashStage
from runtime.model.drafters.head import AutoregressiveStage
from runtime.model.kv_cache import LayerCache

_OFFSET_BITS = 8  # These low bits of a DFlash row's TOKEN column count the drafts before it in its block.


class _EmulatedHead(EmulatedStage):
    def __init__(self, *parts: Any, **named: Any) -> None:
        super().__init__(*parts, **named)
        self._reading = self.roofline.reading()

    def upload_features(self, features: Tensor) -> Tensor:
        size = len(features) * self.real_config.feature_bytes
        self.clock.launch(Cost(self.clock.card.host_link_seconds(size), 1))
        return features


class EmulatedAutoregressiveHead(_EmulatedHead):
    def __init__(self, stage: AutoregressiveStage, *parts: Any, **named: Any) -> None:
        super().__init__(stage, *parts, **named)
        self.features = self.new_hidden(len(stage.features))

    def output_features(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(
        self,
        hidden: Tensor,
        batches: Sequence[Batch],
        cache: Sequence[LayerCache],
        taps: Mapping[int, Tensor] = {},
        tokens: Tensor | None = None,
    ) -> Tensor:
        self.clock.launch(self._reading(len(hidden)))
        self._launch_layers(len(hidden), batches[0])
        stream = hidden.numpy().view(np.uint64)
        before = self.features.numpy().view(np.uint64)[: len(stream), CONTEXT]
        stream[:, CONTEXT] = before + term_of(stream[:, TOKEN], batches[0].positions.numpy() + 1)
        return hidden


class EmulatedDFlash(_EmulatedHead):
    """A block's rows all hold their anchor's context. Sampling then follows the target's own tokens from there."""

    def __init__(self, stage: DFlashStage, *parts: Any, **named: Any) -> None:
        super().__init__(stage, *parts, **named)
        assert stage.recipe.block
        self._first_row = stage.recipe.block.first_row
        self._next_context = np.zeros(1, np.uint64)  # after the last row that was sampled, whose block may go on

    def store_context(self, features: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> None:
        self.clock.launch(self._reading(len(features)))
        slots = batch.slots.numpy()
        is_live = slots >= 0
        blocks, offsets = np.divmod(slots[is_live], self._keys.shape[1])
        self._keys[blocks, offsets] = features.numpy().view(np.uint64)[is_live, CONTEXT]

    def forward(
        self,
        hidden: Tensor,
        batches: Sequence[Batch],
        cache: Sequence[LayerCache],
        taps: Mapping[int, Tensor] = {},
        tokens: Tensor | None = None,
    ) -> Tensor:
        batch = batches[0]
        query_lens = self._launch_layers(len(hidden), batch)
        lengths = query_lens[query_lens > 0]
        stream = hidden.numpy().view(np.uint64)[: lengths.sum()]
        positions = batch.positions.numpy()[: len(stream)]
        anchors = batch.query_starts.numpy()[: len(lengths)]
        blocks, offsets = np.divmod(np.maximum(positions[anchors] - 1, 0), self._keys.shape[1])
        table_starts = batch.table_starts.numpy()[: len(lengths)]
        before = self._keys[batch.block_ids.numpy()[table_starts + blocks], offsets]
        stream[:, CONTEXT] = np.repeat(before + term_of(stream[anchors, TOKEN], positions[anchors]), lengths)
        drafts_before = np.maximum(positions - np.repeat(positions[anchors], lengths) - self._first_row, 0)
        stream[:, TOKEN] = (positions + 1 - self._first_row) << _OFFSET_BITS | drafts_before
        return hidden

    def _hashes(self, settings: Tensor) -> Words:
        positions, drafts_before = np.divmod(self._sampled_rows[:, TOKEN], np.uint64(2**_OFFSET_BITS))
        hashes = np.zeros(len(positions), np.uint64)
        following = np.concatenate([self._next_context, hashes])  # Row i's own context is entry i.
        for count in np.unique(drafts_before):
            (rows,) = np.nonzero(drafts_before == count)
            contexts = following[rows] if count else self._sampled_rows[rows, CONTEXT]
            hashes[rows] = own = hashes_of(contexts, settings.numpy()[rows])
            following[rows + 1] = contexts + term_of(self._tokens_of(own).astype(np.uint64), positions[rows])
        self._next_context = following[-1:]
        return hashes
