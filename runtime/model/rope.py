"""Rotary position tables. transformers computes a scaling's frequencies once, and workers get them as plain values."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runtime.kernels.interface import Rotary

# The frequencies of these types need not change from batch to batch.
_SCALINGS = ("linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    """A layer's rotary embedding. Two are equal if they give the same tables, however their configs are spelt."""

    parameters: dict[str, Any] = field(compare=False)  # transformers' `rope_parameters`, as job files record them
    frequencies: list[float]  # radians per position, for each pair of a head's rotated elements
    amplitude: float  # the factor on the cosines and sines
    sharpening: list[float] | None  # Llama 4's beta and original context: queries grow with each multiple of that

    def __str__(self) -> str:
        return str(self.parameters)


def positions_of(parameters: dict[str, Any] | None, trained: int) -> tuple[int, int]:
    """The default context length, and the longest. `trained` is the config's max_position_embeddings."""
    parameters = parameters or {}
    original = parameters.get("original_max_position_embeddings") or trained
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        longest = max(trained, int(original * parameters["factor"]))
        return longest, longest
    if parameters.get("rope_type") == "longrope":
        return original, trained
    return trained, trained


def rope_for(parameters: dict[str, Any], hf: Any, head_dim: int, context: int) -> Rope:
    """The rotary embedding that `parameters` give in the model whose transformers config is `hf`.

    LongRoPE's factors are chosen here by the `context`, where transformers chooses them by each batch's length.
    """
    parameters = dict(parameters)
    kind = parameters["rope_type"]
    width = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
    if not 0 < width + width % 2 <= head_dim:  # As in transformers, an odd width is rounded up.
        raise ValueError(f"RoPE cannot rotate {width} of a head's {head_dim} elements")
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    amplitude = 1.0
    if kind in ("yarn", "longrope"):
        original = parameters.get("original_max_position_embeddings") or hf.max_position_embeddings
        factor = parameters.get("factor") or hf.max_position_embeddings / original
        parameters |= {"original_max_position_embeddings": original, "factor": factor}
    if kind == "longrope":
        factors = parameters["factors"] = parameters["long_factor" if context > original else "short_factor"]
        if len(factors) != len(frequencies):
            raise ValueError(f"LongRoPE needs {len(frequencies)} factors, and the config has {len(factors)}")
    if kind != "default":
        frequencies, amplitude = _scaled(parameters, hf, head_dim, context)
    beta = parameters.get("llama_4_scaling_beta")
    sharpening = [beta, parameters["original_max_position_embeddings"]] if beta else None
    return Rope(parameters, frequencies.tolist(), amplitude, sharpening)


def _scaled(parameters: dict[str, Any], hf: Any, head_dim: int, context: int) -> tuple[Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := parameters["rope_type"]) not in _SCALINGS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported; {', '.join(_SCALINGS)} are")
    one_layer = copy.copy(hf)
    one_layer.rope_parameters = dict(parameters)
    one_layer.head_dim = head_dim
    return ROPE_INIT_FUNCTIONS[kind](one_layer, seq_len=context)


def rotary_for(rope: Rope | None, context: int, device: torch.device) -> Rotary:
    """The kernels' tables for `context` positions. Without a `rope`, they rotate nothing."""
    if rope is None:
        return Rotary(torch.empty(context, 0, device=device))
    positions = torch.arange(context, dtype=torch.float32)
    angles = positions[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32)
    table = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
    if not rope.sharpening:
        return Rotary(table.to(device))
    beta, original = rope.sharpening
    query_scales = 1 + beta * (positions // original).log1p()
    return Rotary(table.to(device), query_scales.to(device))
