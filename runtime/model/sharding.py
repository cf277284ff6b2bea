"""Tensor parallelism, applied from outside the decoder: it is given a narrower model, and told where shards meet."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Norm
from runtime.model.config import ModelConfig
from runtime.model.decoder import Finish, Stage
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.sampling.candidates import Shards, draw_among_candidates, needs_whole_logits
from runtime.model.sampling.rule import SamplingRule
from runtime.model.staging import upload

# A layer with one of these roles has a size that shards divide. Each row gives its name for users, and its field.
_DIVIDED = {
    "attention_out": ("attention heads", "heads"),
    "expert_down": ("experts' width", "expert_size"),
    "shared_down": ("shared expert's width", "shared_expert_size"),
    "down": ("MLP width", "intermediate_size"),
}


def undivided(config: ModelConfig, shards: int) -> str | None:
    """Names a size of the model that `shards` does not divide, or returns None if the model can be split."""
    for layer in config.distinct_layers:
        sizes = {name: getattr(layer, size) for role, (name, size) in _DIVIDED.items() if role in layer.names}
        # If the shards are a multiple of the KV heads, several hold each head. The same goes for Mamba-2's groups.
        if "attention_out" in layer.names and shards % layer.kv_heads:
            sizes["KV heads"] = layer.kv_heads
        if "delta_out" in layer.names and (delta := layer.delta):
            if not delta.is_mamba or shards % delta.key_heads:
                sizes["Mamba-2 groups" if delta.is_mamba else "linear attention's key heads"] = delta.key_heads
            sizes["recurrent heads"] = delta.value_heads
        for name, size in sizes.items():
            if size % shards:
                return f"the {name} of {config.name} ({size})"
    return None


def shard_config(config: ModelConfig, shards: int) -> ModelConfig:
    """The config of one shard. Each holds a slice of every expert, so loads are equal whatever the routing."""

    def divided(sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: size if name == "head_dim" else -(-size // shards) for name, size in sizes.items()}

    if delta := config.delta:
        delta = delta._replace(key_heads=max(1, delta.key_heads // shards), value_heads=delta.value_heads // shards)
    kinds = [kind._replace(sizes=divided(kind.sizes)) if kind.sizes else kind for kind in config.kinds]
    names = "kv_heads", "vocab_size", *(size for _, size in _DIVIDED.values())
    sizes = divided({name: getattr(config, name) for name in names})
    return replace(config, delta=delta, kinds=kinds, **sizes)  # type: ignore[arg-type]


def _mean_square(x: Tensor) -> Tensor:
    """Sums in float64, so that a GPU's order of summing, which depends on the batch, does not show in float32."""
    return x.double().square().mean(1, keepdim=True).float()


class ShardedStage(Stage):
    """One shard of a stage: a slice of every layer's width, and of the vocabulary."""

    calls_only_kernels = False

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, layers: range, with_head: bool, shards: Shards
    ) -> None:
        self.shards = shards
        super().__init__(config, weights, kernels, layers, with_head)
        per_shard = self.config.vocab_size
        vocabulary = range(config.vocab_size)
        self.own_tokens = vocabulary[shards.rank * per_shard :][:per_shard]
        self._smallest_shard = len(vocabulary[(shards.size - 1) * per_shard :])

    def _own_part(self, config: ModelConfig) -> ModelConfig:
        return shard_config(config, self.shards.size)

    def _tensors(self, weights: Weights) -> Tensors:
        return Tensors(self.whole_config, weights, self.shards.rank, self.shards.size)

    def embed(self, tokens: Tensor) -> Tensor:
        own = tokens - self.shards.rank * self.config.vocab_size
        held = (own >= 0) & (own < self.config.vocab_size)
        return self.shards.sum(super().embed(own * held).where(held[:, None], 0))

    def _normalise_across_heads(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        """These norms span every shard's heads, so the shards average their mean squares."""
        q_norm, k_norm = norms
        q_width = len(q_norm.gains)
        q, k, _ = qkv.tensor_split([q_width, q_width + len(k_norm.gains)], dim=1)
        own_means = torch.stack([_mean_square(q), _mean_square(k)])
        means = self.shards.sum(own_means) / self.shards.size
        for part, norm, mean in zip((q, k), norms, means, strict=True):
            part.copy_(part * (mean + norm.eps).rsqrt() * norm.gains)
        return qkv

    def _normalise_groups(self, x: Tensor, norm: Norm) -> Tensor:
        """With more shards than groups, the shards that share a group average their mean squares."""
        assert self.whole_config.delta
        groups = self.whole_config.delta.key_heads
        if (sharers := self.shards.size // groups) <= 1:
            return super()._normalise_groups(x, norm)
        own_group = self.shards.rank // sharers
        means = x.new_zeros(groups, len(x), 1, dtype=torch.float32)
        means[own_group] = _mean_square(x)
        mean = self.shards.sum(means)[own_group] / sharers
        return x.copy_(x * (mean + norm.eps).rsqrt() * norm.gains)

    def _join(self, hidden: Tensor | None, finish: Finish, post_norm: Norm | None) -> Tensor:
        branch = self.shards.sum(finish())
        if post_norm:
            return self.kernels.rms_norm(branch, post_norm, add_to=hidden)
        return branch if hidden is None else hidden.add_(branch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._gathered(super().logits(hidden))

    def _gathered(self, own_logits: Tensor) -> Tensor:
        return torch.cat(self.shards.gather(own_logits), dim=1)[:, : self.whole_config.vocab_size].contiguous()

    def _rows_by_need(self, rules: Sequence[SamplingRule]) -> tuple[list[int], list[int]]:
        """Returns the rows that need whole logits, and the rows that can be sampled among each shard's candidates."""
        needs = [needs_whole_logits(rule, self._smallest_shard) for rule in rules]
        return [row for row, need in enumerate(needs) if need], [row for row, need in enumerate(needs) if not need]

    def _index(self, rows: list[int]) -> Tensor:
        return upload(array("q", rows), self.device)

    def logits_to_sample(self, hidden: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        whole_rows, candidate_rows = self._rows_by_need(rules)
        if not candidate_rows:
            return self.logits(hidden)
        own = self.own_tokens
        own_logits = super().logits(hidden)
        logits = own_logits.new_full((len(hidden), self.whole_config.vocab_size), -torch.inf)
        logits[:, own.start : own.stop] = own_logits[:, : len(own)]
        if whole_rows:
            rows = self._index(whole_rows)
            logits[rows] = self._gathered(own_logits[rows])
        return logits

    def sample(self, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        whole_rows, candidate_rows = self._rows_by_need(rules)
        among_candidates = partial(draw_among_candidates, self.kernels, self.shards, self.own_tokens)
        if not whole_rows:
            return among_candidates(logits, settings, rules)
        if not candidate_rows:
            return self.kernels.sample(logits, settings)
        whole = self._index(whole_rows)
        others = self._index(candidate_rows)
        tokens = settings.new_empty(len(rules))
        tokens[whole] = self.kernels.sample(logits[whole], settings[whole])
        tokens[others] = among_candidates(logits[others], settings[others], [rules[row] for row in candidate_rows])
        return tokens
