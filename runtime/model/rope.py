"""Rotary position tables, with the scalings that the supported families use.

`rope` is always a dict of transformers' `rope_parameters`, and `trained` is the config's `max_position_embeddings`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from runtime.kernels import Rotary


def _original(rope: dict[str, Any], trained: int) -> int:
    return rope.get("original_max_position_embeddings") or trained


def positions_of(rope: dict[str, Any] | None, trained: int) -> tuple[int, int]:
    """The default context length, and the longest that the scaling allows."""
    if rope and rope["rope_type"] == "yarn" and rope.get("factor"):
        longest = max(trained, int(_original(rope, trained) * rope["factor"]))
        return longest, longest
    return _original(rope, trained) if rope and rope["rope_type"] == "longrope" else trained, trained


def fixed_for(context: int, rope: dict[str, Any], trained: int) -> dict[str, Any]:
    """The parameters with every default filled in. LongRoPE's factors are chosen here, so no batch can change them."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return dict(rope)
    original = _original(rope, trained)
    fixed = rope | {"original_max_position_embeddings": original, "factor": rope.get("factor") or trained / original}
    if rope["rope_type"] == "longrope":
        fixed["factors"] = rope["long_factor" if context > original else "short_factor"]
    return fixed


def inverse_frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """Radians per position, for each pair of a head's rotated elements."""
    width = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    # The other scalings divide each frequency by `factor`, except for the share of it that is `kept`.
    match rope["rope_type"]:
        case "default":
            return plain
        case "longrope":
            if len(rope["factors"]) != len(plain):
                raise ValueError(f"LongRoPE needs {len(plain)} factors, and the config has {len(rope['factors'])}")
            return plain / torch.tensor(rope["factors"], dtype=torch.float32)
        case "linear":
            kept = torch.zeros_like(plain)
        case "llama3":
            turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        case "yarn":
            fast, slow = _yarn_ramp(rope, width)
            kept = 1 - (torch.arange(len(plain)) - fast) / (slow - fast or 1e-3)
        case other:
            raise ValueError(f"RoPE scaling {other!r} is not supported; linear, llama3, yarn and longrope are")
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
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"]))
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def is_same_rotation(one: dict[str, Any] | None, other: dict[str, Any] | None, head_dim: int) -> bool:
    """Whether two sets of parameters give the same tables. A config that is saved again may spell them otherwise."""
    if one is None or other is None:
        return one is other

    def effect(rope: dict[str, Any]) -> tuple[object, ...]:
        beta = rope.get("llama_4_scaling_beta")
        sharpening = (beta, rope["original_max_position_embeddings"]) if beta else None
        return inverse_frequencies(rope, head_dim).tolist(), _amplitude(rope), sharpening

    return effect(one) == effect(other)


def rotary_for(rope: dict[str, Any] | None, head_dim: int, context: int, device: torch.device) -> Rotary:
    if rope is None:
        return Rotary(torch.empty(context, 0, device=device))
    positions = torch.arange(context, dtype=torch.float32)
    angles = positions[:, None] * inverse_frequencies(rope, head_dim)
    table = torch.cat([angles.cos(), angles.sin()], dim=1) * _amplitude(rope)
    if not (beta := rope.get("llama_4_scaling_beta")):
        return Rotary(table.to(device))
    # Attention grows sharper with each multiple of the original context.
    query_scales = 1 + beta * (positions // rope["original_max_position_embeddings"]).log1p()
    return Rotary(table.to(device), query_scales.to(device))
