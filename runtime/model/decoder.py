"""The decoder of every family, as a stage: a range of layers over a ragged batch. This is the one loop of layers."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from runtime.kernels.interface import Attention, AttentionRule, Batch, Cells, Gate, Kernels, Matrix, Norm, Rotary
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.kv_cache import ADAPTER_LAYER, LayerCache
from runtime.model.layers import (
    Branch,
    Layer,
    Mixture,
    Mlp,
    Parallel,
    PerLayerInput,
    Recurrence,
    SelfAttention,
    load_layer,
    norm_of,
)
from runtime.model.loading.checkpoint import (
    EMBEDDING,
    FINAL_NORM,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    PER_LAYER_TABLE,
)
from runtime.model.loading.quantising import fuse_and_quantise
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.per_layer_embeddings import PerLayerEmbeddings
from runtime.model.rope import rotary_for
from runtime.model.sampling.rule import SamplingRule
from runtime.model.staging import to_device
from runtime.model.weight_updates.in_place import load_in_place

Finish = Callable[..., Tensor]  # a branch's last matmul, which takes `add_to`
Prepared = dict[tuple[int, AttentionRule], Attention]  # by cache group and rule


def load_table(tensors: Tensors, name: str, kernels: Kernels) -> Matrix:
    """Loads the embedding or the head."""
    format = tensors.config.table_formats.get(name)
    return kernels.pack(fuse_and_quantise([tensors.table(name)], format, kernels))


class Stage:
    """A range of layers. It has the embedding if they come first, and the head if they come last or `with_head`."""

    calls_only_kernels = True  # `Kernels.replayed` can record a `forward` that calls nothing but the kernels.
    per_layer: PerLayerEmbeddings | None = None
    _own_embedding: Matrix | None = None  # A later stage holds the embedding only to make per-layer embeddings.

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        layers: range | None = None,
        with_head: bool = False,
        embedding_on_host: bool = False,
    ) -> None:
        self.config = self._own_part(config)  # A shard's config is narrower than `whole_config`.
        self.kernels = kernels
        self.whole_config = config
        self.device = weights.device
        layers = range(config.layers) if layers is None else layers
        self.layer_numbers = layers
        is_first = layers.start == 0
        is_last = layers.stop == config.layers
        # The tables are the largest matrices, so they load first, while there is most room for packing's copy.
        table = functools.cache(functools.partial(self._load_table, weights))  # A tied head is loaded only once.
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
        if config.per_layer_size and layers:
            self.per_layer = PerLayerEmbeddings.load(config, weights, kernels, layers)
            self._own_embedding = None if is_first else table(EMBEDDING)
            self.calls_only_kernels = False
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
        tables = (self.embedding, EMBEDDING), (self._own_embedding, EMBEDDING), (self.head, self.config.head_name)
        # Tables that share their memory are written once.
        distinct = {id(held.weights): (held, name) for held, name in reversed(tables) if held}
        for held, name in distinct.values():
            if name in changed:
                load_in_place(held, table(name))
        table.cache_clear()
        if self.final_norm and FINAL_NORM in changed:
            load_in_place(self.final_norm, self.load_norm(weights, FINAL_NORM))
        if self.per_layer and any(name in changed for name in (PER_LAYER_TABLE, PER_LAYER_PROJECTION, PER_LAYER_NORM)):
            per_layer = PerLayerEmbeddings.load(self.whole_config, weights, self.kernels, self.layer_numbers)
            load_in_place(self.per_layer, per_layer)
        for layer, number in zip(self.layers, self.layer_numbers, strict=True):
            prefix = f"model.layers.{number}"
            if any(name.startswith(f"{prefix}.") for name in changed):
                load_in_place(layer, self.load_layer(weights, prefix, self.whole_config.kinds[number]))

    def for_adapter(self, layer: Layer, final_norm: Norm) -> Self:
        """A stage that has only an adapter's layer, and shares this stage's head."""
        other = copy.copy(self)
        other.layers = [layer]
        other.layer_numbers = range(ADAPTER_LAYER, ADAPTER_LAYER + 1)
        other.final_norm = final_norm
        other.embedding = other.per_layer = None
        return other

    def new_hidden(self, tokens: int) -> Tensor:
        """Allocates a residual stream for that many tokens."""
        return torch.empty(tokens, self.config.hidden_size, dtype=self.config.dtype, device=self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.embedding or self._own_embedding
        assert table is not None
        rows = self.kernels.embed(tokens, table)
        return rows if self._embedding_scale == 1 else rows * self._embedding_scale

    def embed_on_host(self, tokens: list[int]) -> Tensor:
        """Looks the tokens up in an embedding that is in host memory, and uploads the rows."""
        return to_device(Stage.embed(self, torch.tensor(tokens)), self.device)

    def forward(
        self,
        hidden: Tensor,
        batches: Sequence[Batch],
        cache: Sequence[LayerCache],
        taps: Mapping[int, Tensor] = {},
        tokens: Tensor | None = None,
    ) -> Tensor:
        """Runs the layers on the residual stream, [tokens, hidden_size]: in place, except on the reference kernels.

        `batches` has one batch for each cache group. `taps[i]` gets a copy of the input of the model's layer i. Only
        per-layer embeddings need the `tokens`.
        """
        kernels = self.kernels
        per_layer_inputs = self._per_layer_inputs(hidden, tokens)
        hidden, first_input = self._layer_inputs(hidden)
        prepared: Prepared = {}
        for index, (layer, (group, memory)) in enumerate(zip(self.layers, cache, strict=True)):
            if (number := self.layer_numbers[index]) in taps:
                kernels.copy(hidden, taps[number])
            if mixer := layer.mixer:
                finish = self._mix(hidden if index else first_input, mixer, memory, batches[group], prepared)
                hidden = self._join(hidden, finish, mixer.post_norm)
            if layer.feed_forward:
                hidden = self._feed_forward(hidden, layer.feed_forward, add_to=hidden)
            if layer.per_layer_input:
                hidden = self._add_per_layer_input(hidden, layer.per_layer_input, per_layer_inputs[index])
            if layer.stream_scale is not None:
                hidden = kernels.gated(hidden, layer.stream_scale, Gate.IDENTITY)
        if self.layer_numbers.stop in taps:
            kernels.copy(hidden, taps[self.layer_numbers.stop])
        return hidden

    def _per_layer_inputs(self, hidden: Tensor, tokens: Tensor | None) -> Sequence[Tensor]:
        if not self.per_layer:
            return ()
        assert tokens is not None
        embedded = self.embed(tokens) if self._own_embedding else hidden
        return self.per_layer.inputs(self.kernels, tokens, embedded).unbind()

    def _layer_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The stream that enters the layers, and what the first attention reads. A drafter mixes features in here."""
        return hidden, hidden

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.kernels.rms_norm(x, norm) if norm else x

    def _mix(self, x: Tensor, mixer: Branch, memory: Tensor | Cells | None, batch: Batch, prepared: Prepared) -> Finish:
        """Runs attention or a recurrence up to its last matmul, which is left for `_join`."""
        match mixer.block, memory:
            case SelfAttention() as block, Tensor() as kv:
                mixed = self._attend(x, mixer.norm, block, kv, batch, prepared)
            case Recurrence() as block, Cells() as cells:
                mixed = self._recur(self._normed(x, mixer.norm), block, cells, batch)
        return functools.partial(self.kernels.linear, mixed, block.out)

    def _attend(
        self, x: Tensor, norm: Norm | None, block: SelfAttention, kv: Tensor, batch: Batch, prepared: Prepared
    ) -> Tensor:
        kernels = self.kernels
        qkv = kernels.linear(x, block.qkv, norm)
        qkv = self._normalise_across_heads(qkv, block.qk_norms) if block.qk_norms else qkv
        qkv = kernels.rope_store(qkv, kv, batch, block.rotary, block.head_norms, block.rule.shares_kv)
        if (key := (batch.group, block.rule)) not in prepared:
            prepared[key] = kernels.attention_for(batch, qkv, kv, block.rule)
        attended = prepared[key](qkv, kv, block.sinks)
        if block.output_gates is None:
            return attended
        return kernels.gated(attended, kernels.linear(x, block.output_gates, norm), Gate.SIGMOID)

    def _recur(self, x: Tensor, block: Recurrence, cells: Cells, batch: Batch) -> Tensor:
        kernels = self.kernels
        qkvz = kernels.linear(x, block.qkvz)
        mixed = kernels.delta_rule(qkvz, kernels.linear(x, block.ba), block.rule, cells, batch)
        return self._normalise_groups(mixed, block.group_norm) if block.group_norm else mixed

    def _feed_forward(self, hidden: Tensor, branch: Branch, add_to: Tensor | None) -> Tensor:
        match block := branch.block:
            case Mlp():
                finish = functools.partial(self.kernels.linear, self._inner(hidden, block, branch.norm), block.down)
            case Mixture():
                finish = functools.partial(self._mixture, hidden, branch.norm, block)
            case Parallel():
                total = None
                for part in block.branches:
                    total = self._feed_forward(hidden, part, add_to=total)
                assert total is not None and branch.post_norm
                return self.kernels.rms_norm(total, branch.post_norm, add_to)
        return self._join(add_to, finish, branch.post_norm)

    def _inner(self, x: Tensor, mlp: Mlp, norm: Norm | None = None) -> Tensor:
        """An MLP's activations, which its `down` matrix reads."""
        if mlp.activation.has_halves:
            return self.kernels.linear(x, mlp.gate_up, norm, mlp.activation.gate)
        up = self.kernels.linear(x, mlp.gate_up, norm)
        return self.kernels.gated(up, up, mlp.activation.gate)

    def _mixture(self, hidden: Tensor, norm: Norm | None, block: Mixture, add_to: Tensor | None = None) -> Tensor:
        kernels = self.kernels
        x = self._normed(hidden, norm)
        logits = kernels.linear(hidden if block.router_norm else x, block.router, block.router_norm, float_out=True)
        if block.latent:
            latent_in, latent_out = block.latent
            latent = kernels.experts(kernels.linear(x, latent_in), logits, block.routed)
            total = kernels.linear(latent, latent_out, add_to=add_to)
        else:
            total = kernels.experts(x, logits, block.routed, add_to)
        if not block.shared:
            return total
        inner = self._inner(x, block.shared)
        if block.shared_router:
            inner = kernels.gated(inner, kernels.linear(x, block.shared_router), Gate.SIGMOID)
        return kernels.linear(inner, block.shared.down, add_to=total)

    def _add_per_layer_input(self, hidden: Tensor, block: PerLayerInput, own_input: Tensor) -> Tensor:
        kernels = self.kernels
        gated = kernels.gated(own_input, kernels.linear(hidden, block.gates), block.gate)
        return kernels.rms_norm(kernels.linear(gated, block.out), block.post_norm, add_to=hidden)

    def _normalise_groups(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.rms_norm(x, norm)

    def _normalise_across_heads(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        q_norm, k_norm = norms
        qkv = self.kernels.rms_norm_columns(qkv, 0, q_norm)
        return self.kernels.rms_norm_columns(qkv, len(q_norm.gains), k_norm)

    def _join(self, hidden: Tensor | None, finish: Finish, post_norm: Norm | None) -> Tensor:
        """Adds a branch to the stream. The branch's last matmul can fuse the addition."""
        return self.kernels.rms_norm(finish(), post_norm, add_to=hidden) if post_norm else finish(add_to=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns float32 [rows, vocab_size]. Tokens outside a draft vocabulary get minus infinity."""
        assert self.head is not None and self.final_norm is not None
        logits = self.kernels.linear(hidden, self.head, self.final_norm, float_out=True)
        if cap := self.config.logit_cap:
            logits = (logits / cap).tanh_() * cap
        if self.head_tokens is None:
            return logits
        all_logits = logits.new_full((len(logits), self.config.vocab_size), -torch.inf)
        return all_logits.scatter_(1, self.head_tokens.expand_as(logits), logits)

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
        replacements = logits.gather(1, columns).masked_fill_(excluded[:, None] >= 0, -torch.inf)
        logits.scatter_(1, columns, replacements)  # A row that excludes nothing gets its own logit back.
        ranked = []
        for _ in range(count):
            ranked.append(self.kernels.sample(logits, settings).clamp_(min=0)[:, None])
            logits.scatter_(1, ranked[-1].long(), -torch.inf)
        tokens = torch.cat(ranked, dim=1)
        return tokens, probabilities.gather(1, tokens.long()).nan_to_num_(0)
