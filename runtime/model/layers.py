"""A layer's weights, packed for one back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.kernels import Experts, Gate, Kernels, Matrix, Norm, Rotary
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import EXPERT_ROLES
from runtime.model.quantising import as_held, experts_as_held
from runtime.model.tensors import Tensors

GATES = {"silu": Gate.SILU, "swish": Gate.SILU, "gelu_pytorch_tanh": Gate.GELU}


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None  # across all heads
    head_norms: tuple[Norm, Norm] | None
    rotary: Rotary
    window: int
    out: Matrix


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    gate: Gate
    down: Matrix


@dataclass(frozen=True, slots=True)
class Branch:
    """stream += post_norm(block(norm(stream))). A family may lack either norm."""

    norm: Norm | None
    block: SelfAttention | Mlp | Experts
    post_norm: Norm | None


Layer = tuple[Branch, Branch]  # one that mixes tokens, then a feed-forward


def norm_of(config: ModelConfig, stored: Tensor) -> Norm:
    return Norm(stored.float() + config.gain_offset, config.norm_eps)


def load_layer(tensors: Tensors, prefix: str, kind: LayerKind, rotary: Rotary, kernels: Kernels) -> Layer:
    config = tensors.config

    def norm(role: str) -> Norm | None:
        return norm_of(config, tensors.gains(prefix, role)) if role in config.names else None

    def norms(q_role: str, k_role: str) -> tuple[Norm, Norm] | None:
        q, k = norm(q_role), norm(k_role)
        return (q, k) if q and k else None

    def matrix(*roles: str, scale: float = 1.0) -> Matrix:
        """One, from the projections that read the same input."""
        parts_of_each = list(zip(*(tensors.matrices(prefix, role) for role in roles), strict=True))
        format = kind.formats.get(roles[0])
        if roles[0] in EXPERT_ROLES:
            held = experts_as_held(parts_of_each, format, kernels)
        else:
            held = as_held(parts_of_each[0], format, kernels)
        bias = torch.cat([tensors.bias(prefix, role) for role in roles]) if roles[0] in config.biased else None
        return kernels.pack(held, bias, scale)

    attention = SelfAttention(
        qkv=matrix("q", "k", "v"),
        qk_norms=norms("q_norm", "k_norm"),
        head_norms=norms("q_head_norm", "k_head_norm"),
        rotary=rotary,
        window=kind.window,
        out=matrix("attention_out", scale=config.residual_scale),
    )
    gate = GATES[config.activation]
    feed_forward: Mlp | Experts
    if kind.sparse:
        matrices = (
            matrix("router"),
            matrix("expert_gate", "expert_up"),
            matrix("expert_down", scale=config.residual_scale),
        )
        feed_forward = Experts(*matrices, gate, config.chosen_experts, config.renormalise)
    else:
        feed_forward = Mlp(matrix("gate", "up"), gate, matrix("down", scale=config.residual_scale))
    return (
        Branch(norm("attention_norm"), attention, norm("attention_post_norm")),
        Branch(norm("feed_forward_norm"), feed_forward, norm("feed_forward_post_norm")),
    )
