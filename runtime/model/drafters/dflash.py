"""DFlash (Chen et al., 2026), a head that drafts a whole block in one forward.

Its cache holds, for every layer, keys and values that are projected straight from the target's features. A block is
the sequence's last token, called the anchor, and then mask tokens. Its rows attend to that cache and to each other.
"""

from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.model.chunk import Chunk, Drafting
from runtime.model.config import BlockRecipe
from runtime.model.drafters.draft_model import DraftContext, RoundTables
from runtime.model.drafters.head import Head, HeadStage
from runtime.model.kv_cache import LayerCache
from runtime.model.layers import SelfAttention
from runtime.model.loading.weights import OverriddenWeights, Weights
from runtime.model.sampling.sampler import Samples
from runtime.model.staging import upload

MASK_EMBEDDING = "model.mask_embedding"


def _halves_from_pairs(tensor: Tensor, head_dim: int, rotated: int) -> Tensor:
    """Reorders each head's outputs, so that the elements that RoPE would turn in pairs lie half its width apart."""
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_dim)]
    return tensor.unflatten(0, (-1, head_dim))[:, order].flatten(0, 1)


class DFlashStage(HeadStage):
    @property
    def _block(self) -> BlockRecipe:
        assert self.recipe.block
        return self.recipe.block

    def _open_weights(self) -> Weights:
        """Interleaved RoPE and a factor on the values are both folded into the weights."""
        stored = super()._open_weights()
        config = stored.config
        block = self._block
        rope = config.kinds[0].rope
        assert rope
        modules = ["q_proj", "k_proj", "q_norm", "k_norm"] if block.interleaved_rope else []
        if block.value_scale != 1:
            modules.append("v_proj")
        prefixes = [f"model.layers.{layer}.self_attn.{module}" for layer in range(config.layers) for module in modules]

        def read_whole(name: str, shape: tuple[int, ...]) -> Tensor:
            tensor = stored.read(name, shape)
            if ".v_proj." in name:
                return tensor * block.value_scale
            return _halves_from_pairs(tensor, config.head_dim, 2 * len(rope.frequencies))

        names = {f"{prefix}.{part}" for prefix in prefixes for part in ("weight", "bias")}
        return OverriddenWeights(stored, names, read_whole) if names else stored

    def _load_own_weights(self, weights: Weights) -> None:
        size = self.config.hidden_size
        self._mask_embedding = weights.read(MASK_EMBEDDING, (size,)) if self._block.has_mask_embedding else None

    def embed(self, tokens: Tensor) -> Tensor:
        rows = super().embed(tokens)
        if self._mask_embedding is None:
            return rows
        return rows.where(tokens[:, None] != self._block.mask_token, self._mask_embedding)

    def store_context(self, features: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> None:
        """Writes each layer's keys and values for the positions that these features belong to."""
        for layer, (_, kv) in zip(self.layers, cache, strict=True):
            block = layer.mixer and layer.mixer.block
            assert isinstance(block, SelfAttention) and isinstance(kv, Tensor)
            self.kernels.rope_store(self.kernels.linear(features, block.qkv), kv, batch, block.rotary, block.head_norms)


class DFlash(Head):
    """Every forward runs whole blocks, as in training, so a draft does not depend on how many others are wanted."""

    def __init__(self, context: DraftContext) -> None:
        super().__init__(DFlashStage, context)
        assert context.config.features and context.config.features.block
        self._block = context.config.features.block
        self._masks = [self._block.mask_token] * (self._block.size - 1)

    @property
    def _stage(self) -> DFlashStage:
        return cast(DFlashStage, self.runner.stage)

    def _store_context(self, features: Tensor, batches: Sequence[Batch]) -> None:
        with self._stage.kernels.computing():
            self._stage.store_context(features, batches[0], self.runner.layer_caches)

    def warm_up_forward(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        _, batches = self.runner.upload_batch(chunks)
        self._store_context(hidden, batches)
        return super().warm_up_forward(chunks, hidden)

    def start_round(self, tokens: Tensor, start: Tensor, tables: RoundTables, target_tables: RoundTables) -> Tensor:
        count, reading = tokens.shape
        block = self._block
        self._store_context(self._features_in_a_round(target_tables, start, reading), tables(start, reading))
        inputs = torch.cat([tokens[:, -1:], tokens.new_full((count, block.size - 1), block.mask_token)], dim=1)
        hidden = self.runner.forward_on_device(inputs.flatten(), tables(start + reading, block.size))
        return hidden.unflatten(0, (count, block.size))[:, block.first_row :]

    def launch(self, drafting: Drafting) -> tuple[Tensor, list[int]]:
        self.cover(token for chunk in drafting.chunks for token in chunk.tokens)
        features = self._features_of(drafting, self._stage)
        _, batches = self.runner.upload_batch(drafting.chunks)
        self._store_context(features, batches)
        wanted = [(chunk, depth) for chunk, depth in zip(drafting.chunks, drafting.depths, strict=True) if depth]
        at_once = self._context.most_rows // self._block.size
        parts = [self._draft_blocks(wanted[first : first + at_once]) for first in range(0, len(wanted), at_once)]
        tokens = [part.tokens for part in parts]
        probabilities = [piece.view(torch.int32) for part in parts for piece in part.probabilities]
        nothing = torch.empty(0, dtype=torch.int32, device=self.runner.device)  # `cat` refuses an empty list.
        owners = [owner for owner, depth in enumerate(drafting.depths) for _ in range(depth)]
        return torch.cat([nothing, *tokens, *probabilities]), owners

    def _draft_blocks(self, wanted: Sequence[tuple[Chunk, int]]) -> Samples:
        """Runs a block after each chunk, and samples its first drafts."""
        block = self._block
        blocks = [Chunk([chunk.tokens[-1], *self._masks], chunk.end, chunk.blocks) for chunk, _ in wanted]
        hidden = self.runner.forward(blocks)
        rows = array("i")
        sampling = []
        for first, (chunk, depth) in zip(range(block.first_row, len(hidden), block.size), wanted, strict=True):
            rows.extend(range(first, first + depth))
            # The sampler sees a chunk of the anchor and the earlier drafts. Masks stand in for those drafts.
            *read, anchor = chunk.tokens
            tokens = [anchor, *self._masks[: depth - 1]]
            sampling.append(Chunk(tokens, chunk.end - 1, chunk.blocks, depth, chunk.rule, [*chunk.history, *read]))
        return self.runner.sample(hidden[upload(rows, hidden.device)], sampling, with_probabilities=True)
