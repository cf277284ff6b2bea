"""Tensor parallelism, applied from outside the decoder: it is given a narrower model, and told where shards meet."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Norm
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights
from runtime.model.sampling.candidates import Shards, draw_among_candidates, needs_whole_logits
from runtime.model.sampling.rule import SamplingRule
from runtime.model.staging import upload


def undivided(config: ModelConfig, shards: int) -> str | None:
    """Names a size of the model that `shards` does not divide, or returns None if the model can be split."""
    sizes = {"attention heads": config.heads, "experts' width": config.expert_size}
    sizes["shared expert's width"] = config.shared_expert_size
    if config.delta:
        sizes["linear attention's key heads"] = config.delta.key_heads
    if not all(kind.sparse for kind in config.kinds):
        sizes["MLP width"] = config.intermediate_size
    if shards % config.kv_heads:  # If the shards are a multiple of the KV heads, several hold each head.
        sizes["KV heads"] = config.kv_heads
    return next((f"the {name} of {config.name} ({size})" for name, size in sizes.items() if size % shards), None)


def shard_config(config: ModelConfig, shards: int) -> ModelConfig:
    """The config of one shard. Each holds a slice of every expert, so loads are equal whatever the routing."""
    if delta := config.delta:
        delta = delta._replace(key_heads=delta.key_heads // shards, value_heads=delta.value_heads // shards)
    return replace(
        config,
        delta=delta,
        shared_expert_size=config.shared_expert_size // shards,
        heads=config.heads // shards,
        kv_heads=max(1, config.kv_heads // shards),
        intermediate_size=config.intermediate_size // shards,
        expert_size=config.expert_size // shards,
        vocab_size=-(-config.vocab_size // shards),
    )


class ShardedStage(Stage):
    calls_only_kernels = False

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, layers: range, with_head: bool, shards: Shards
    ) -> None:
        self.shards = shards
        super().__init__(config, weights, kernels, layers, with_head)
        each = self.config.vocab_size
        vocabulary = range(config.vocab_size)
        self.own_tokens = vocabulary[shards.rank * each :][:each]
        self._smallest_shard = len(vocabulary[(shards.size - 1) * each :])

    def _own_part(self, config: ModelConfig) -> ModelConfig:
        return shard_config(config, self.shards.size)

    def _tensors(self, weights: Weights) -> Tensors:
        return Tensors(self.whole_config, weights, self.shards.rank, self.shards.size)

    def embed(self, tokens: Tensor) -> Tensor:
        own = tokens - self.shards.rank * self.config.vocab_size
        held = (own >= 0) & (own < self.config.vocab_size)
        return self.shards.sum(super().embed(own * held).where(held[:, None], 0))

    def _normalise_across_heads(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> Tensor:
        q, k, _ = qkv.tensor_split([len(norms[0].gains), len(norms[0].gains) + len(norms[1].gains)], dim=1)
        # A GPU's order of summing depends on the batch. From float64, that does not show in float32.
        own_means = torch.stack([part.double().square().mean(1, keepdim=True) for part in (q, k)]).float()
        for part, norm, mean in zip((q, k), norms, self.shards.sum(own_means) / self.shards.size, strict=True):
            part.copy_(part * (mean + norm.eps).rsqrt() * norm.gains)
        return qkv

    def _join(self, hidden: Tensor, finish: Callable[..., Tensor], post_norm: Norm | None) -> Tensor:
        branch = self.shards.sum(finish())
        return self.kernels.rms_norm(branch, post_norm, add_to=hidden) if post_norm else hidden.add_(branch)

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
        if not (whole_rows and candidate_rows):
            return self.kernels.sample(logits, settings) if whole_rows else among_candidates(logits, settings, rules)
        whole = self._index(whole_rows)
        others = self._index(candidate_rows)
        tokens = settings.new_empty(len(rules))
        tokens[whole] = self.kernels.sample(logits[whole], settings[whole])
        tokens[others] = among_candidates(logits[others], settings[others], [rules[row] for row in candidate_rows])
        return tokens
