"""Tells models apart by their weights, whatever their files, names and stored types."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from runtime.model.checkpoint import EMBEDDING, HEAD, opened
from runtime.model.config import ModelConfig
from runtime.model.weights import SafetensorsWeights

_VERSION_1_LENGTH = 16
_ROWS_AT_ONCE = 4096


def fingerprint(config: ModelConfig, load_format: str, like: str | None = None) -> str:
    """A digest of every weight; or, to compare with one from a version 1 file, a digest `like` that one."""
    digest = hashlib.sha256(repr((config.layers, config.hidden_size, config.heads, config.vocab_size)).encode())
    is_version_1 = like is not None and len(like) == _VERSION_1_LENGTH
    if load_format != "dummy":
        digest.update(_rows_of_three_tensors(config) if is_version_1 else _checksums(config))
    return digest.hexdigest()[: _VERSION_1_LENGTH if is_version_1 else 32]


def _checksums(config: ModelConfig) -> bytes:
    checkpoint = config.checkpoint()
    layers = tuple(f"model.layers.{index}." for index in range(config.layers))
    names = [f"{EMBEDDING}.weight", "model.norm.weight", *[f"{HEAD}.weight"] * (not config.tied_head)]
    names += [name for name in checkpoint.names if name.startswith(layers) and name.endswith(("weight", "bias"))]
    places = [checkpoint.find(name) for name in names]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return repr(list(threads.map(_checksum, *zip(*places, strict=True)))).encode()


def _checksum(path: Path, name: str) -> int:
    """Of the values as bfloat16, the usual stored type, wherever that is exact; and otherwise as float32."""
    checksum = 0
    with opened(path) as file:
        for rows in file.get_tensor(name).split(_ROWS_AT_ONCE):
            if rows.dtype != torch.bfloat16:
                rounded = rows.bfloat16()
                rows = rounded if torch.equal(rounded.to(rows.dtype), rows) else rows.float()
            checksum = zlib.crc32(rows.view(torch.uint8).numpy().data, checksum)
    return checksum


def _rows_of_three_tensors(config: ModelConfig) -> bytes:
    weights = SafetensorsWeights(replace(config, dtype_name="float32"), torch.device("cpu"))
    last, hidden = f"model.layers.{config.layers - 1}", config.hidden_size
    shapes = {
        "model.norm.weight": (hidden,),
        f"{last}.self_attn.v_proj.weight": (config.kv_heads * config.head_dim, hidden),
        f"{last}.mlp.down_proj.weight": (hidden, config.intermediate_size),
    }
    return b"".join(weights.read(name, shape, (slice(8),)).numpy().tobytes() for name, shape in shapes.items())
