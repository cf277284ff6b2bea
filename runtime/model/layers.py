"""A layer's weights, packed for one back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import (
    CONV_WIDTH,
    Activation,
    AttentionRule,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Rotary,
    Routing,
)
from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.loading.quantising import fuse_and_quantise, stack_experts
from runtime.model.loading.tensors import Tensors
from runtime.model.roles import EXPERT_ROLES

GATES = {"silu": Gate.SILU, "swish": Gate.SILU, "gelu_pytorch_tanh": Gate.GELU}
UNGATED = {"relu2": Gate.RELU}  # A feed-forward without a gate multiplies its output by this function of it.


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None  # each over all heads at once
    head_norms: Norm | None  # as `Kernels.rope_store` takes them
    rotary: Rotary
    rule: AttentionRule
    sinks: Tensor | None
    output_gates: Matrix | None
    out: Matrix


@dataclass(frozen=True, slots=True)
class Recurrence:
    qkvz: Matrix
    ba: Matrix
    rule: DeltaRule
    group_norm: Norm | None  # Mamba-2 applies this norm after the gate.
    out: Matrix


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    activation: Activation
    down: Matrix


@dataclass(frozen=True, slots=True)
class Mixture:
    router: Matrix
    router_norm: Norm | None  # A router with its own norm reads the stream, and not what the experts read.
    routed: Experts
    latent: tuple[Matrix, Matrix] | None  # into the routed experts' space, and out of it
    shared: Mlp | None
    shared_router: Matrix | None  # This router's one output gates the shared expert.


@dataclass(frozen=True, slots=True)
class Branch:
    """stream += post_norm(block(norm(stream))). A family may lack either norm."""

    norm: Norm | None
    block: "SelfAttention | Recurrence | Mlp | Mixture | Parallel"
    post_norm: Norm | None


@dataclass(frozen=True, slots=True)
class Parallel:
    """The sum of branches that all read the stream, and that each have a post-norm."""

    branches: tuple[Branch, ...]


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """stream += post_norm(out(gate(gates(stream)) * the layer's own embedding of the token))."""

    gates: Matrix
    gate: Gate
    out: Matrix
    post_norm: Norm


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Branch | None  # attention or a recurrence
    feed_forward: Branch | None
    per_layer_input: PerLayerInput | None
    stream_scale: Tensor | None  # [1]


def norm_of(config: ModelConfig, stored: Tensor) -> Norm:
    return Norm(stored.float() + config.gain_offset, config.norm_eps)


class _LayerLoader:
    def __init__(self, tensors: Tensors, prefix: str, kind: LayerKind, kernels: Kernels) -> None:
        self._tensors = tensors.of_layer(kind)
        self._prefix = prefix
        self._kind = kind
        self._kernels = kernels
        self._config = self._tensors.config

    def _has(self, role: str) -> bool:
        return role in self._config.names

    def _floats(self, role: str) -> Tensor:
        return self._tensors.floats(self._prefix, role).float()

    def _optional(self, role: str) -> Tensor | None:
        return self._floats(role) if self._has(role) else None

    def _norm(self, role: str) -> Norm | None:
        return norm_of(self._config, self._floats(role)) if self._has(role) else None

    def _biases(self, roles: Sequence[str]) -> Tensor | None:
        if roles[0] not in self._config.biased:
            return None
        return torch.cat([self._tensors.bias(self._prefix, role) for role in roles], dim=-1)

    def _matrix(self, *wanted: str, scale: float = 1.0) -> Matrix:
        """Loads the projections that read the same input as one fused matrix, without any that the layer lacks."""
        roles = list(filter(self._has, wanted))
        format = self._kind.formats.get(roles[0])
        by_role = (self._tensors.matrices(self._prefix, role) for role in roles)
        by_expert = list(zip(*by_role, strict=True))  # A dense matrix counts as one expert.
        if roles[0] in EXPERT_ROLES:
            fused = stack_experts(by_expert, format, self._kernels)
        else:
            fused = fuse_and_quantise(by_expert[0], format, self._kernels)
        return self._kernels.pack(fused, self._biases(roles), scale)

    def _qkv_and_gates(self) -> tuple[Matrix, Matrix | None]:
        if not self._has("gated_q"):
            return self._matrix("q", "k", "v" if self._has("v") else "k"), None
        (gated_q,), (k,), (v,) = (self._tensors.matrices(self._prefix, role) for role in ("gated_q", "k", "v"))
        q, gates = (_half_of_each_head(gated_q, half, self._config.head_dim) for half in (0, 1))
        format = self._kind.formats.get("gated_q")
        qkv = fuse_and_quantise([q, k, v], format, self._kernels)
        gates = fuse_and_quantise([gates], format, self._kernels)
        return self._kernels.pack(qkv), self._kernels.pack(gates)

    def _head_norms(self) -> Norm | None:
        gains = [norm.gains for norm in map(self._norm, ("q_head_norm", "k_head_norm")) if norm]
        if self._config.normalises_values and self._kind.has_kv:
            gains.append(torch.ones_like(gains[0]))
        return Norm(torch.stack(gains), self._config.norm_eps) if gains else None

    def _attention(self, rotary: Rotary) -> SelfAttention:
        kind = self._kind
        qkv, output_gates = self._qkv_and_gates()
        q_norm, k_norm = self._norm("q_norm"), self._norm("k_norm")
        rule = AttentionRule(
            self._config.attention_scale,
            kind.window,
            kind.causal,
            has_sinks=self._has("sinks"),
            shares_kv=not kind.has_kv,
        )
        return SelfAttention(
            qkv=qkv,
            qk_norms=(q_norm, k_norm) if q_norm and k_norm else None,
            head_norms=self._head_norms(),
            rotary=rotary,
            rule=rule,
            sinks=self._optional("sinks"),
            output_gates=output_gates,
            out=self._matrix("attention_out", scale=self._config.residual_scale),
        )

    def _convolution(self, with_bias_row: bool) -> Tensor:
        """`DeltaRule.conv`. A narrower convolution is padded with zeros, and so is the row of a missing bias."""
        roles = [f"delta_{part}_conv" for part in "qkv"]
        taps = torch.cat([self._floats(role)[:, 0] for role in roles])  # [channels, its own width]
        taps = F.pad(taps, (CONV_WIDTH - taps.shape[1], int(with_bias_row))).T.contiguous()
        bias = self._biases(roles)
        return taps if bias is None else torch.cat([taps[:-1], bias[None].float()])

    def _recurrence(self) -> Recurrence:
        config = self._config
        assert config.delta
        log_rates = self._floats("delta_log_rates")
        key_heads = max(1, config.delta.key_heads * len(log_rates) // config.delta.value_heads)
        rule = DeltaRule(
            shape=config.delta._replace(key_heads=key_heads, value_heads=len(log_rates)),  # this shard's heads
            conv=self._convolution(with_bias_row=config.delta.is_mamba),
            decay_rates=log_rates.exp(),
            step_biases=self._floats("delta_step_biases"),
            gains=self._floats("delta_skips" if config.delta.is_mamba else "delta_norm"),  # with no `gain_offset`
            eps=config.norm_eps,
            step_limits=(config.least_step, config.most_step),
        )
        group_gains = self._optional("delta_group_norm")
        return Recurrence(
            qkvz=self._matrix("delta_q", "delta_k", "delta_v", "delta_z"),
            ba=self._matrix("delta_b", "delta_a"),
            rule=rule,
            group_norm=None if group_gains is None else Norm(group_gains.view(key_heads, -1), config.norm_eps),
            out=self._matrix("delta_out", scale=config.residual_scale),
        )

    def mixer(self, rotary: Rotary) -> Branch | None:
        if not (self._kind.recurrent or self._has("attention_out")):
            return None
        block = self._recurrence() if self._kind.recurrent else self._attention(rotary)
        return Branch(self._norm("attention_norm"), block, self._norm("attention_post_norm"))

    def _activation(self) -> Activation:
        name = self._config.activation
        return Activation(GATES[name]) if name in GATES else Activation(UNGATED[name], has_halves=False)

    def _mlp(self, prefix: str = "") -> Mlp:
        gate_up = self._matrix(f"{prefix}gate", f"{prefix}up")
        return Mlp(gate_up, self._activation(), self._matrix(f"{prefix}down", scale=self._config.residual_scale))

    def _routed(self) -> Experts:
        config = self._config
        score_biases = self._optional("router_score_biases")
        groups = config.expert_groups, config.chosen_groups
        return Experts(
            gate_up=self._matrix("expert_gate", "expert_up"),
            down=self._matrix("expert_down", scale=config.residual_scale * config.routed_scale),
            activation=self._activation()._replace(limit=config.swiglu_limit, alpha=config.swiglu_alpha),
            routing=Routing(config.chosen_experts, config.renormalise, score_biases is not None, *groups),
            score_biases=score_biases,
            weight_scales=self._optional("router_weight_scales"),
        )

    def _mixture(self) -> Mixture | Parallel:
        config = self._config
        router_norm = None
        if self._has("router_norm"):
            router_norm = Norm(self._floats("router_norm") * config.hidden_size**-0.5, config.norm_eps)
        mixture = Mixture(
            router=self._matrix("router"),
            router_norm=router_norm,
            routed=self._routed(),
            latent=(self._matrix("latent_in"), self._matrix("latent_out")) if self._has("latent_in") else None,
            shared=self._mlp("shared_") if self._has("shared_up") else None,
            shared_router=self._matrix("shared_router") if self._has("shared_router") else None,
        )
        if not (mixture.shared and self._has("shared_norm")):
            return mixture
        shared = Branch(self._norm("shared_norm"), mixture.shared, self._norm("shared_post_norm"))
        routed = Branch(self._norm("expert_norm"), replace(mixture, shared=None), self._norm("expert_post_norm"))
        return Parallel((shared, routed))

    def feed_forward(self) -> Branch | None:
        if not (self._kind.sparse or self._has("down")):
            return None
        block = self._mixture() if self._kind.sparse else self._mlp()
        return Branch(self._norm("feed_forward_norm"), block, self._norm("feed_forward_post_norm"))

    def per_layer_input(self) -> PerLayerInput | None:
        if not (post_norm := self._norm("per_layer_post_norm")):
            return None
        gate = self._activation().gate
        return PerLayerInput(self._matrix("per_layer_gate"), gate, self._matrix("per_layer_out"), post_norm)

    def stream_scale(self) -> Tensor | None:
        return self._tensors.floats(self._prefix, "stream_scale") if self._has("stream_scale") else None


def _half_of_each_head(matrix: Tensor | Quantised, half: int, head_dim: int) -> Tensor | Quantised:
    """The rows of `gated_q` that make the queries, if `half` is 0, or the gates, if it is 1."""

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, 2, head_dim))[:, half].flatten(0, 1)

    return rows(matrix) if isinstance(matrix, Tensor) else matrix.mapped(rows)


def load_layer(tensors: Tensors, prefix: str, kind: LayerKind, rotary: Rotary, kernels: Kernels) -> Layer:
    load = _LayerLoader(tensors, prefix, kind, kernels)
    return Layer(load.mixer(rotary), load.feed_forward(), load.per_layer_input(), load.stream_scale())
