"""A layer's weights, packed for one back end."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import CONV_WIDTH, DeltaRule, Experts, Gate, Kernels, Matrix, Norm, Rotary
from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import EXPERT_ROLES
from runtime.model.loading.quantising import fuse_and_quantise, stack_experts
from runtime.model.loading.tensors import Tensors

GATES = {"silu": Gate.SILU, "swish": Gate.SILU, "gelu_pytorch_tanh": Gate.GELU}


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None  # each over all heads at once
    head_norms: tuple[Norm, Norm] | None  # each over one head at a time
    rotary: Rotary
    window: int
    causal: bool
    output_gates: Matrix | None
    out: Matrix


@dataclass(frozen=True, slots=True)
class GatedDelta:
    qkvz: Matrix
    ba: Matrix
    rule: DeltaRule
    out: Matrix


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    gate: Gate
    down: Matrix


@dataclass(frozen=True, slots=True)
class WithSharedExpert:
    routed: Experts
    shared: Mlp
    shared_router: Matrix  # Its one output gates the shared expert.


@dataclass(frozen=True, slots=True)
class Branch:
    """stream += post_norm(block(norm(stream))). A family may lack either norm."""

    norm: Norm | None
    block: SelfAttention | GatedDelta | Mlp | Experts | WithSharedExpert
    post_norm: Norm | None


Layer = tuple[Branch, Branch]  # attention or a recurrence, then the feed-forward


def norm_of(config: ModelConfig, stored: Tensor) -> Norm:
    return Norm(stored.float() + config.gain_offset, config.norm_eps)


class _LayerLoader:
    def __init__(self, tensors: Tensors, prefix: str, kind: LayerKind, kernels: Kernels) -> None:
        self._tensors = tensors
        self._prefix = prefix
        self._kind = kind
        self._kernels = kernels
        self._config = tensors.config

    def _floats(self, role: str) -> Tensor:
        return self._tensors.floats(self._prefix, role).float()

    def norm(self, role: str) -> Norm | None:
        return norm_of(self._config, self._floats(role)) if role in self._config.names else None

    def _norms(self, q_role: str, k_role: str) -> tuple[Norm, Norm] | None:
        q, k = self.norm(q_role), self.norm(k_role)
        return (q, k) if q and k else None

    def _matrix(self, *roles: str, scale: float = 1.0) -> Matrix:
        """Loads the projections that read the same input as one fused matrix."""
        tensors = self._tensors
        prefix = self._prefix
        format = self._kind.formats.get(roles[0])
        parts_of_each = list(zip(*(tensors.matrices(prefix, role) for role in roles), strict=True))
        if roles[0] in EXPERT_ROLES:
            fused = stack_experts(parts_of_each, format, self._kernels)
        else:
            fused = fuse_and_quantise(parts_of_each[0], format, self._kernels)
        bias = torch.cat([tensors.bias(prefix, role) for role in roles]) if roles[0] in self._config.biased else None
        return self._kernels.pack(fused, bias, scale)

    def _qkv_and_gates(self) -> tuple[Matrix, Matrix | None]:
        if "gated_q" not in self._config.names:
            return self._matrix("q", "k", "v"), None
        (gated_q,), (k,), (v,) = (self._tensors.matrices(self._prefix, role) for role in ("gated_q", "k", "v"))
        q, gates = (_half_of_each_head(gated_q, half, self._config.head_dim) for half in (0, 1))
        format = self._kind.formats.get("gated_q")
        qkv = fuse_and_quantise([q, k, v], format, self._kernels)
        gates = fuse_and_quantise([gates], format, self._kernels)
        return self._kernels.pack(qkv), self._kernels.pack(gates)

    def attention(self, rotary: Rotary) -> SelfAttention:
        qkv, output_gates = self._qkv_and_gates()
        return SelfAttention(
            qkv=qkv,
            qk_norms=self._norms("q_norm", "k_norm"),
            head_norms=self._norms("q_head_norm", "k_head_norm"),
            rotary=rotary,
            window=self._kind.window,
            causal=self._kind.causal,
            output_gates=output_gates,
            out=self._matrix("attention_out", scale=self._config.residual_scale),
        )

    def gated_delta(self) -> GatedDelta:
        assert self._config.delta
        conv = torch.cat([self._floats(f"delta_{part}_conv")[:, 0] for part in "qkv"])  # [channels, its own width]
        log_rates = self._floats("delta_log_rates")
        gains = self._floats("delta_norm")
        key_heads = self._config.delta.key_heads * len(log_rates) // self._config.delta.value_heads
        rule = DeltaRule(
            shape=self._config.delta._replace(key_heads=key_heads, value_heads=len(log_rates)),  # this shard's heads
            conv=F.pad(conv, (CONV_WIDTH - conv.shape[1], 0)).T.contiguous(),
            decay_rates=log_rates.exp(),
            step_biases=self._floats("delta_step_biases"),
            norm=Norm(gains, self._config.norm_eps),  # Unlike the family's other norms, this one has no offset.
        )
        qkvz = self._matrix("delta_q", "delta_k", "delta_v", "delta_z")
        ba = self._matrix("delta_b", "delta_a")
        return GatedDelta(qkvz, ba, rule, self._matrix("delta_out", scale=self._config.residual_scale))

    def _mlp(self, gate: str, up: str, down: str) -> Mlp:
        config = self._config
        return Mlp(self._matrix(gate, up), GATES[config.activation], self._matrix(down, scale=config.residual_scale))

    def feed_forward(self) -> Mlp | Experts | WithSharedExpert:
        config = self._config
        if not self._kind.sparse:
            return self._mlp("gate", "up", "down")
        gate_up = self._matrix("expert_gate", "expert_up")
        down = self._matrix("expert_down", scale=config.residual_scale)
        settings = GATES[config.activation], config.chosen_experts, config.renormalise
        routed = Experts(self._matrix("router"), gate_up, down, *settings)
        if not config.shared_expert_size:
            return routed
        shared = self._mlp("shared_gate", "shared_up", "shared_down")
        return WithSharedExpert(routed, shared, self._matrix("shared_router"))


def _half_of_each_head(matrix: Tensor | Quantised, half: int, head_dim: int) -> Tensor | Quantised:
    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, 2, head_dim))[:, half].flatten(0, 1)

    return rows(matrix) if isinstance(matrix, Tensor) else matrix.mapped(rows)


def load_layer(tensors: Tensors, prefix: str, kind: LayerKind, rotary: Rotary, kernels: Kernels) -> Layer:
    load = _LayerLoader(tensors, prefix, kind, kernels)
    mixer = load.gated_delta() if kind.recurrent else load.attention(rotary)
    return (
        Branch(load.norm("attention_norm"), mixer, load.norm("attention_post_norm")),
        Branch(load.norm("feed_forward_norm"), load.feed_forward(), load.norm("feed_forward_post_norm")),
    )
