"""Rotary position tables, with the scalings that the supported families use."""

import math
from typing import Any

import torch
from torch import Tensor


def inverse_frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """[head_dim / 2] radians per position."""
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial rotary embeddings are not supported")
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    # Every scaling slows each frequency by `factor`, but for the share of it that is `kept`.
    match rope["rope_type"]:
        case "default":
            return plain
        case "linear":
            kept = torch.zeros_like(plain)
        case "llama3":
            turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        case "yarn":
            fast, slow = _yarn_ramp(rope, head_dim)
            kept = 1 - (torch.arange(len(plain)) - fast) / (slow - fast or 1e-3)
        case other:
            raise ValueError(f"RoPE scaling {other!r} is not supported; linear, llama3 and yarn are")
    return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1))


def _yarn_ramp(rope: dict[str, Any], head_dim: int) -> tuple[float, float]:
    """The indices of the frequencies that turn beta_fast and beta_slow times over the original context."""
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    fast, slow = (
        head_dim / 2 * math.log(radians / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), min(slow, head_dim - 1)


def _amplitude(rope: dict[str, Any]) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def rotation_table(rope: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """float32 [positions, head_dim]: the cosines, then the sines."""
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * inverse_frequencies(rope, head_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _amplitude(rope)
