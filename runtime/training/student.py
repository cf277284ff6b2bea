"""The adapter in differentiable form. `runtime/pipeline/adapter.py` runs the same weights on the tuned kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.config import ModelConfig
from runtime.model.decoder import EMBEDDING, FINAL_NORM, HEAD
from runtime.model.rope import rotation_table
from runtime.model.weights import Weights
from runtime.training.data import Answer

_RANDOM_NEGATIVES = 1536


def initial_weights(config: ModelConfig, weights: Weights, layer: int) -> dict[str, Tensor]:
    """A copy of one of the model's own later layers, behind a linear map that starts as the identity."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    projections = {"self_attn.q_proj": (q, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden),
                   "self_attn.o_proj": (hidden, q), "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden),
                   "mlp.down_proj": (hidden, inner)}  # fmt: skip
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
    shapes |= {
        f"{name}.bias": shape[:1] for name, shape in projections.items() if name.partition(".")[2] in config.biased
    }
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk" if config.qk_norm}
    tensors = {
        f"layer.{name}": weights.read(f"model.layers.{layer}.{name}", shape).float() for name, shape in shapes.items()
    }
    norm = tensors["norm.weight"] = weights.read(FINAL_NORM, (hidden,)).float()
    return tensors | {"input_norm.weight": torch.ones_like(norm), "input.weight": norm.new_zeros(hidden, hidden)}


class Student:
    def __init__(self, config: ModelConfig, weights: Weights, device: torch.device) -> None:
        self._config, self.device = config, device
        name = EMBEDDING if config.tied_head else HEAD
        self._head = weights.read(f"{name}.weight", (config.vocab_size, config.hidden_size)).float()
        self._rotations = rotation_table(config.rope, config.head_dim, config.context).to(device)
        self.weights: dict[str, Tensor] = {}

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self._config.norm_eps)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _heads(self, x: Tensor, name: str, positions: Tensor | None = None) -> Tensor:
        """[heads, tokens, head_dim], rotated if `positions` are given."""
        x = self._linear(x, f"layer.self_attn.{name}_proj").unflatten(1, (-1, self._config.head_dim)).transpose(0, 1)
        if positions is None:
            return x
        a, b = (self._norm(x, f"layer.self_attn.{name}_norm") if self._config.qk_norm else x).chunk(2, dim=2)
        cos, sin = self._rotations[positions].chunk(2, dim=1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)

    def hidden(self, answers: list[Answer]) -> Tensor:
        """The adapter's output at every position that predicts a token of an answer. Prompts give keys only."""
        lengths, asked = [len(answer.hidden) for answer in answers], [len(answer.top_tokens) for answer in answers]
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        rows = torch.cat(
            [torch.arange(length) >= length - count for length, count in zip(lengths, asked, strict=True)]
        ).to(self.device)
        x = torch.cat([answer.hidden for answer in answers]).to(self.device).float()
        x = x + self._linear(self._norm(x, "input_norm"), "input")
        normed = self._norm(x, "layer.input_layernorm")
        queries = self._heads(normed[rows], "q", positions[rows]).split(asked, dim=1)
        keys = self._heads(normed, "k", positions).split(lengths, dim=1)
        values = self._heads(normed, "v").split(lengths, dim=1)
        attended = []
        for q, k, v in zip(queries, keys, values, strict=True):
            visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=self.device).tril(
                k.shape[1] - q.shape[1]
            )
            attended.append(
                F.scaled_dot_product_attention(q[None], k[None], v[None], visible, enable_gqa=True)[0].transpose(0, 1)
            )
        x = x[rows] + self._linear(torch.cat(attended).flatten(1), "layer.self_attn.o_proj")
        normed = self._norm(x, "layer.post_attention_layernorm")
        gated = F.silu(self._linear(normed, "layer.mlp.gate_proj")) * self._linear(normed, "layer.mlp.up_proj")
        return x + self._linear(gated, "layer.mlp.down_proj")

    def logits(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden, "norm") @ self._head.T

    def loss(self, answers: list[Answer]) -> Tensor:
        """Cross-entropy against the full model's distribution.

        The whole head would cost several times the adapter, so the softmax runs over the tokens that the
        teacher names anywhere in the batch, and a random sample that is weighted to stand for the rest.
        """
        tokens = torch.cat([answer.top_tokens for answer in answers]).to(self.device)
        teacher = torch.cat([answer.top_logprobs for answer in answers]).to(self.device).float().softmax(1)
        named, columns = tokens.unique(return_inverse=True)
        unnamed = (
            torch.ones(len(self._head), dtype=torch.bool, device=self.device)
            .index_fill_(0, named.long(), False)
            .nonzero()[:, 0]
        )
        others = unnamed[torch.randperm(len(unnamed), device=self.device)[:_RANDOM_NEGATIVES]]
        log_weights = teacher.new_zeros(len(named) + len(others))
        log_weights[len(named) :] = torch.tensor(max(len(unnamed), 1) / max(len(others), 1)).log()
        logits = F.linear(self._norm(self.hidden(answers), "norm"), self._head[torch.cat([named, others])], log_weights)
        return -(teacher * logits.log_softmax(1).gather(1, columns)).sum(1).mean()
