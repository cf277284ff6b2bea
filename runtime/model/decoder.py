"""The decoder of every family, as a stage: a range of layers over a ragged batch. This is the one loop of layers."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from runtime.kernels.interface import Attention, Batch, Cells, Experts, Kernels, Matrix, Norm, Rotary
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.kv_cache import ADAPTER_LAYER, LayerCache
from runtime.model.layers import GatedDelta, Layer, Mlp, SelfAttention, WithSharedExpert, load_layer, norm_of
from runtime.model.loading.checkpoint import EMBEDDING, FINAL_NORM
from runtime.model.loading.quantising import fuse_and_quantise
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.rope import rotary_for
from runtime.model.sampling.rule import SamplingRule
from runtime.model.staging import to_device
from runtime.model.weight_updates.in_place import load_in_place


def load_table(tensors: Tensors, name: str, kernels: Kernels) -> Matrix:
    """Loads the embedding or the head."""
    format = tensors.config.table_formats.get(name)
    return kernels.pack(fuse_and_quantise([tensors.table(name)], format, kernels))


class Stage:
    """A range of layers. It has the embedding if they come first, and the head if they come last or `with_head`."""

    calls_only_kernels = True  # If so, `Kernels.replayed` can record `forward`.

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        layers: range | None = None,
        with_head: bool = False,
        embedding_on_host: bool = False,
    ) -> None:
        self.config = self._own_part(config)  # A shard's is narrower than `whole_config`.
        self.kernels = kernels
        self.whole_config = config
        self.device = weights.device
        layers = range(config.layers) if layers is None else layers
        self.layer_numbers = layers
        is_first = layers.start == 0
        is_last = layers.stop == config.layers
        # The largest matrices load first, while there is most room for the copy that packing makes.
        table = functools.cache(functools.partial(self._load_table, weights))
        self.embedding_on_host = embedding_on_host
        self.embedding = None
        if is_first:
            self.embedding = self._load_table(weights, EMBEDDING).on_host() if embedding_on_host else table(EMBEDDING)
        # The scale is rounded to the model's dtype, as in transformers.
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=config.dtype).item()
        self.head = replace(table(config.head_name), scale=config.logit_scale) if with_head or is_last else None
        self.own_tokens = range(config.vocab_size)  # the tokens whose rows this shard holds
        self.head_tokens: Tensor | None = None  # int64: the token of each of the head's outputs, if it has only some
        self.final_norm = self.load_norm(weights, FINAL_NORM) if is_last else None
        self._rotaries: dict[str, Rotary] = {}  # Layers with the same parameters share one.
        self.layers = [self.load_layer(weights, f"model.layers.{index}", config.kinds[index]) for index in layers]

    def _own_part(self, config: ModelConfig) -> ModelConfig:
        return config

    def _tensors(self, weights: Weights) -> Tensors:
        return Tensors(self.whole_config, weights)

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        return load_table(self._tensors(weights), name, self.kernels)

    def load_norm(self, weights: Weights, name: str) -> Norm:
        return norm_of(self.config, weights.read(name, (self.config.hidden_size,)))

    def load_layer(self, weights: Weights, prefix: str, kind: LayerKind) -> Layer:
        return weights.layer(prefix, kind, functools.partial(self._load_layer, weights, prefix))

    def _load_layer(self, weights: Weights, prefix: str, kind: LayerKind) -> Layer:
        if (key := repr(kind.rope)) not in self._rotaries:
            self._rotaries[key] = rotary_for(kind.rope, self.config.context, self.device)
        return load_layer(self._tensors(weights), prefix, kind, self._rotaries[key], self.kernels)

    def load_in_place(self, weights: Weights, changed: Collection[str]) -> None:
        """Reads again each table, norm and layer that has any of the `changed` tensors, into the same memory."""
        table = functools.cache(functools.partial(self._load_table, weights))
        has_one_table = self.embedding and self.head and self.embedding.weights is self.head.weights
        for held, name in ((self.embedding, EMBEDDING), (None if has_one_table else self.head, self.config.head_name)):
            if held and name in changed:
                load_in_place(held, table(name))
        table.cache_clear()
        if self.final_norm and FINAL_NORM in changed:
            load_in_place(self.final_norm, self.load_norm(weights, FINAL_NORM))
        for layer, number in zip(self.layers, self.layer_numbers, strict=True):
            if any(name.startswith(f"model.layers.{number}.") for name in changed):
                load_in_place(layer, self.load_layer(weights, f"model.layers.{number}", self.config.kinds[number]))

    def for_adapter(self, layer: Layer, final_norm: Norm) -> Self:
        """A stage that has only an adapter's layer, and shares this stage's head."""
        other = copy.copy(self)
        other.layers = [layer]
        other.layer_numbers = range(ADAPTER_LAYER, ADAPTER_LAYER + 1)
        other.final_norm = final_norm
        other.embedding = None
        return other

    def new_hidden(self, tokens: int) -> Tensor:
        """Allocates a residual stream for that many tokens."""
        return torch.empty(tokens, self.config.hidden_size, dtype=self.config.dtype, device=self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        rows = self.kernels.embed(tokens, self.embedding)
        return rows if self._embedding_scale == 1 else rows * self._embedding_scale

    def embed_on_host(self, tokens: list[int]) -> Tensor:
        """Looks the tokens up in an embedding that is in host memory, and uploads the rows."""
        return to_device(Stage.embed(self, torch.tensor(tokens)), self.device)

    def forward(
        self, hidden: Tensor, batches: Sequence[Batch], cache: Sequence[LayerCache], taps: Mapping[int, Tensor] = {}
    ) -> Tensor:
        """Runs the layers on the residual stream, [tokens, hidden_size]: in place, except on the reference kernels.

        `batches` has one batch for each cache group. `taps[i]` gets a copy of the input of the model's layer i.
        """
        hidden, first_input = self._layer_inputs(hidden)
        kernels = self.kernels
        attentions: dict[tuple[int, ...], Attention] = {}  # by cache group and mask
        for index, (layer, (group, own_cache)) in enumerate(zip(self.layers, cache, strict=True)):
            batch = batches[group]
            if (number := self.layer_numbers[index]) in taps:
                kernels.copy(hidden, taps[number])
            for branch in layer:
                match block := branch.block:
                    case SelfAttention():
                        assert isinstance(own_cache, Tensor)
                        x = hidden if index else first_input
                        attended = self._attend(x, branch.norm, block, own_cache, batch, attentions)
                        finish = functools.partial(kernels.linear, attended, block.out)
                    case GatedDelta():
                        assert isinstance(own_cache, Cells)
                        normed = self._normed(hidden, branch.norm)
                        qkvz = kernels.linear(normed, block.qkvz)
                        ba = kernels.linear(normed, block.ba)
                        recalled = kernels.delta_rule(qkvz, ba, block.rule, own_cache, batch)
                        finish = functools.partial(kernels.linear, recalled, block.out)
                    case Mlp():
                        inner = kernels.linear(hidden, block.gate_up, branch.norm, block.gate)
                        finish = functools.partial(kernels.linear, inner, block.down)
                    case Experts():
                        finish = functools.partial(kernels.experts, self._normed(hidden, branch.norm), block)
                    case WithSharedExpert():
                        finish = functools.partial(self._with_shared_expert, self._normed(hidden, branch.norm), block)
                hidden = self._join(hidden, finish, branch.post_norm)
        if self.layer_numbers.stop in taps:
            kernels.copy(hidden, taps[self.layer_numbers.stop])
        return hidden

    def _layer_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The stream that enters the layers, and what the first attention reads. A drafter mixes features in here."""
        return hidden, hidden

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.kernels.rms_norm(x, norm) if norm else x

    def _attend(
        self,
        x: Tensor,
        norm: Norm | None,
        block: SelfAttention,
        kv: Tensor,
        batch: Batch,
        prepared: dict[tuple[int, ...], Attention],
    ) -> Tensor:
        kernels = self.kernels
        qkv = kernels.linear(x, block.qkv, norm)
        qkv = self._normalise_across_heads(qkv, block.qk_norms) if block.qk_norms else qkv
        qkv = kernels.rope_store(qkv, kv, batch, block.rotary, block.head_norms)
        if (key := (batch.group, block.window, block.causal)) not in prepared:
            prepared[key] = kernels.attention_for(
                batch, qkv, kv, self.config.attention_scale, block.window, block.causal
            )
        attended = prepared[key](qkv, kv)
        if block.output_gates is None:
            return attended
        return kernels.sigmoid_gated(attended, kernels.linear(x, block.output_gates, norm))

    def _with_shared_expert(self, x: Tensor, block: WithSharedExpert, add_to: Tensor | None = None) -> Tensor:
        kernels = self.kernels
        inner = kernels.linear(x, block.shared.gate_up, gate=block.shared.gate)
        inner = kernels.sigmoid_gated(inner, kernels.linear(x, block.shared_router))
        return kernels.linear(inner, block.shared.down, add_to=kernels.experts(x, block.routed, add_to))

    def _normalise_across_heads(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        q_norm, k_norm = norms
        return self.kernels.rms_norm_columns(self.kernels.rms_norm_columns(qkv, 0, q_norm), len(q_norm.gains), k_norm)

    def _join(self, hidden: Tensor, finish: Callable[..., Tensor], post_norm: Norm | None) -> Tensor:
        """Adds a branch to the stream. `finish` is the branch's last matmul, which can fuse the addition."""
        return self.kernels.rms_norm(finish(), post_norm, add_to=hidden) if post_norm else finish(add_to=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 [rows, vocab_size]. Tokens outside a draft vocabulary get minus infinity."""
        assert self.head is not None and self.final_norm is not None
        logits = self.kernels.linear(hidden, self.head, self.final_norm, float_out=True)
        if cap := self.config.logit_cap:
            logits = (logits / cap).tanh_() * cap
        if self.head_tokens is None:
            return logits
        nothing = logits.new_full((len(logits), self.config.vocab_size), -torch.inf)
        return nothing.scatter_(1, self.head_tokens.expand_as(logits), logits)

    def logits_to_sample(self, hidden: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        """The logits that `sample` needs for these rules. A shard leaves other shards' tokens out where it can."""
        return self.logits(hidden)

    def sample(self, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        """Samples a token from each row. `Kernels.sample` describes the settings."""
        return self.kernels.sample(logits, settings)

    def sample_drafts(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """Samples drafts, and returns their probabilities too. A row with no valid token drafts token 0."""
        probabilities = logits.softmax(1)
        tokens = self.kernels.sample(logits, settings).clamp_(min=0)
        return tokens, probabilities.gather(1, tokens.long()[:, None])[:, 0].nan_to_num_(0)

    def rank_drafts(self, logits: Tensor, settings: Tensor, count: int, excluded: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's draft and its runners-up under the same noise, with their probabilities: [rows, count] each.

        A runner-up is what would be sampled without the tokens before it. `excluded` has, for each row, a token to
        leave out or -1. This overwrites the logits.
        """
        probabilities = logits.softmax(1)
        columns = excluded.long().clamp(0, logits.shape[1] - 1)[:, None]
        logits.scatter_(1, columns, logits.gather(1, columns).masked_fill_(excluded[:, None] >= 0, -torch.inf))
        ranked = []
        for _ in range(count):
            ranked.append(self.kernels.sample(logits, settings).clamp_(min=0)[:, None])
            logits.scatter_(1, ranked[-1].long(), -torch.inf)
        tokens = torch.cat(ranked, dim=1)
        return tokens, probabilities.gather(1, tokens.long()).nan_to_num_(0)
