"""The decoder of the Llama, Mistral and Qwen families, as a stage: a range of layers over a ragged batch."""

import copy
from typing import Self

import torch
from torch import Tensor

from runtime.kernels import Batch, Forward, Kernels, Layer, Matrix, Norm
from runtime.model.checkpoint import EMBEDDING, HEAD
from runtime.model.config import ModelConfig
from runtime.model.rope import rotation_table
from runtime.model.weights import Weights

FINAL_NORM = "model.norm.weight"


class Stage:
    """Holds the embedding if its layers come first, and the head if they come last or `with_head`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        layers: range | None = None,
        with_head: bool = False,
    ) -> None:
        self.config, self.kernels = config, kernels
        layers = layers or range(config.layers)
        # The largest matrices load first, while there is most room for the copy that packing makes.
        tied_or_own_head = EMBEDDING if config.tied_head else HEAD
        names = {EMBEDDING} if layers.start == 0 else set()
        if with_head or layers.stop == config.layers:
            names.add(tied_or_own_head)
        tables = {name: self._pack(weights, config.hidden_size, {name: config.vocab_size}) for name in names}
        self.embedding, self.head = tables.get(EMBEDDING), tables.get(tied_or_own_head)
        self.final_norm = self.load_norm(weights, FINAL_NORM) if layers.stop == config.layers else None
        self.layers = [self.load_layer(weights, f"model.layers.{index}") for index in layers]
        self.device = self.layers[0].mlp_norm.gains.device
        self._rotations = rotation_table(config.rope, config.head_dim, config.context).to(self.device)
        self._fused = self._fuse()

    def _fuse(self) -> Forward | None:
        return self.kernels.fuse(self.layers, self._rotations)

    def _pack(self, weights: Weights, inputs: int, outputs: dict[str, int]) -> Matrix:
        """One matrix from the projections that read the same input."""

        def joined(suffix: str, *more_shape: int) -> Tensor:
            parts = [weights.read(f"{name}.{suffix}", (rows, *more_shape)) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        biased = next(iter(outputs)).rpartition(".")[2] in self.config.biased
        return self.kernels.pack(joined("weight", inputs), joined("bias") if biased else None)

    def load_norm(self, weights: Weights, name: str, width: int | None = None) -> Norm:
        return Norm(weights.read(name, (width or self.config.hidden_size,)), self.config.norm_eps)

    def load_layer(self, weights: Weights, prefix: str) -> Layer:
        config, attention, mlp = self.config, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def head_norm(name: str) -> Norm:
            return self.load_norm(weights, f"{attention}.{name}.weight", config.head_dim)

        return Layer(
            attention_norm=self.load_norm(weights, f"{prefix}.input_layernorm.weight"),
            qkv=self._pack(
                weights, hidden, {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
            ),
            qk_norms=(head_norm("q_norm"), head_norm("k_norm")) if config.qk_norm else None,
            attention_out=self._pack(weights, q, {f"{attention}.o_proj": hidden}),
            mlp_norm=self.load_norm(weights, f"{prefix}.post_attention_layernorm.weight"),
            gate_up=self._pack(weights, hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            down=self._pack(weights, inner, {f"{mlp}.down_proj": hidden}),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        return self.kernels.embed(tokens, self.embedding)

    def embed_on_host(self, tokens: list[int]) -> Tensor:
        """For an embedding that was left in host memory."""
        return Stage.embed(self, torch.tensor(tokens)).to(self.device)

    def forward(self, hidden: Tensor, batch: Batch, cache: list[Tensor]) -> None:
        """Runs the layers on the residual stream, [tokens, hidden_size], in place. `cache` has one entry a layer."""
        if self._fused:
            self._fused(hidden, batch, cache)
            return
        kernels = self.kernels
        attend = kernels.attention_for(batch, self.config.heads, cache[0])
        for layer, kv in zip(self.layers, cache, strict=True):
            qkv = kernels.linear(hidden, layer.qkv, layer.attention_norm)
            kernels.rope_store(qkv, kv, batch, self._rotations, layer.qk_norms)
            self._project(attend(qkv, kv), layer.attention_out, hidden)
            inner = kernels.linear(hidden, layer.gate_up, layer.mlp_norm, gated=True)
            self._project(inner, layer.down, hidden)

    def _project(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        """Back into the residual stream: the one place where tensor shards must be summed."""
        self.kernels.linear(x, matrix, add_to=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size]."""
        assert self.head is not None and self.final_norm is not None
        return self.kernels.linear(hidden, self.head, self.final_norm, float_out=True)

    def with_layers(self, layers: list[Layer], final_norm: Norm | None = None) -> Self:
        """A stage of other layers that shares this one's embedding and head."""
        other = copy.copy(self)
        other.layers, other.final_norm = layers, final_norm
        other._fused = other._fuse()
        return other
