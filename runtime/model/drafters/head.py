"""Heads: drafters that read their target's features.

A head's position p stands for the features of the target's position p, and for the token after it. So its positions
are one lower than its tokens' (`ModelConfig.lead`).
"""

from array import array
from collections.abc import Collection
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from runtime.kernels.interface import Batch, Matrix
from runtime.model.chunk import Chunk, Drafting
from runtime.model.decoder import Stage, load_table
from runtime.model.drafters.draft_model import DraftContext, DraftModel, RoundTables
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.loading.checkpoint import EMBEDDING, HEAD
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.sharding import ShardedStage
from runtime.model.staging import to_device, upload
from runtime.model.weight_updates.in_place import load_in_place

TOKEN_OFFSETS = "model.d2t"  # what to add to each of the LM head's outputs, to get its token


class HeadStage(Stage):
    """A head's layers. It shares the target's tables where the target's stage has them whole, and else loads them."""

    target_tensors: tuple[str, ...] = (EMBEDDING, HEAD)  # the prefixes of the target's tensors that it may read

    def __init__(self, context: DraftContext) -> None:
        config = context.config
        assert config.features
        self.recipe = config.features
        self._context = context
        self.from_the_target: list[object] = []  # its weights that come from the target's checkpoint
        weights = self._open_weights()
        super().__init__(config, weights, context.kernels)
        if config.head_outputs < config.vocab_size:
            self.head_tokens = torch.arange(config.head_outputs, device=self.device)
            if self.recipe.has_token_offsets:
                self.head_tokens += config.checkpoint().whole(TOKEN_OFFSETS).to(self.device, torch.int64)
        self._load_own_weights(weights)

    def _open_weights(self) -> Weights:
        return self._context.open_weights(self._context.config)

    def _load_own_weights(self, weights: Weights) -> None:
        """Loads whatever the head has beyond a decoder's layers and tables."""

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        if name not in self.recipe.borrowed_tables:
            return super()._load_table(weights, name)
        config, stage, _ = self._context.target
        table = (stage.embedding if name == EMBEDDING else stage.head) if stage else None
        if table is None or isinstance(stage, ShardedStage):
            tensors = Tensors(config, self._context.open_weights(config))
            table = load_table(tensors, EMBEDDING if config.tied_head else name, self.kernels)
        self.from_the_target.append(table)
        return table

    def upload_features(self, features: Tensor) -> Tensor:
        return to_device(features, self.device)


class Head(DraftModel):
    """What all heads share: how they get their features, and the weights that they take from the target."""

    def __init__(self, stage_type: type[HeadStage], context: DraftContext) -> None:
        config = context.config
        self._context = context
        self._loaded = stage_type(context)
        vocabulary = draft_vocabulary_for(self._loaded, config.covered_tokens, range(config.head_outputs))
        super().__init__(context.new_runner(self._loaded, context.cache), vocabulary)

    def target_changed(self, changed: Collection[str]) -> None:
        if any(name.startswith(self._loaded.target_tensors) for name in changed):
            reloaded = type(self._loaded)(self._context)
            load_in_place(self._loaded.from_the_target, reloaded.from_the_target)
            if self.vocabulary:
                self.vocabulary.refresh()

    def _features_of(self, drafting: Drafting, stage: HeadStage) -> Tensor:
        """The features of each position of the chunks: from the target's cache, its host store, or the command."""
        store = self._context.target.features
        if store is None:
            sent = torch.frombuffer(bytearray(drafting.features), dtype=stage.new_hidden(0).dtype)
            return stage.upload_features(sent.view(len(drafting.feature_slots), -1))
        features = store.read(upload(array("i", drafting.feature_slots), store.device))
        return features if self._context.target.stage else stage.upload_features(features)

    def _features_in_a_round(self, target_tables: RoundTables, start: Tensor, count: int) -> Tensor:
        """The features of `count` positions of each sequence in a whole round, from the target's cache."""
        store = self._context.target.features
        assert store is not None
        return store.read(target_tables(start, count)[0].slots)


class AutoregressiveStage(HeadStage):
    """A stage whose `_layer_inputs` joins the tokens' embeddings to the first rows of `features`."""

    calls_only_kernels = False

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self.features = self.new_hidden(context.most_rows).zero_()

    def output_features(self, hidden: Tensor) -> Tensor:
        """The features that the head's own output stands for."""
        return self._normed(hidden, self.final_norm if self.recipe.norm_output else None)


class AutoregressiveHead(Head):
    """Makes one draft a forward. Beyond what the target has computed, its own output stands in for the features."""

    _own_features: Tensor  # the output features of the rows that sampled in the last forward

    @property
    def _stage(self) -> AutoregressiveStage:
        return cast(AutoregressiveStage, self.runner.stage)

    def start_round(self, tokens: Tensor, start: Tensor, tables: RoundTables, target_tables: RoundTables) -> Tensor:
        self._stage.features[: tokens.numel()] = self._features_in_a_round(target_tables, start, tokens.shape[1])
        return super().start_round(tokens, start, tables, target_tables)

    def continue_round(self, tokens: Tensor, batches: list[Batch], last_hidden: Tensor) -> Tensor:
        self._stage.features[: len(tokens)] = self._stage.output_features(last_hidden)
        return self.runner.forward_on_device(tokens, batches)

    def _forward(self, drafting: Drafting, chunks: list[Chunk], last_samples: Tensor | None) -> Tensor:
        stage = self._stage
        if last_samples is None:
            features = self._features_of(drafting, stage)
        else:  # Each chunk's one token is an index from the end of the last samples, and so of their features.
            features = self._own_features[upload(array("i", [chunk.tokens[0] for chunk in chunks]), stage.device)]
        stage.features[: len(features)] = features
        hidden = super()._forward(drafting, chunks, last_samples)
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        if sampling := array("i", [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampled]):
            self._own_features = stage.output_features(hidden[upload(sampling, stage.device)])
        return hidden
