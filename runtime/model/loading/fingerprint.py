"""Tells models apart by their weights, whatever their files, names and stored types."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from runtime.model.config import ModelConfig
from runtime.model.loading.checkpoint import FINAL_NORM, TABLES
from runtime.model.loading.files import Files
from runtime.model.loading.lora import lora_of
from runtime.model.loading.tensors import layer_tensor_names
from runtime.model.loading.weights import SafetensorsWeights

_VERSION_1_LENGTH = 16
_VALUES_AT_ONCE = 2**22


def fingerprint(config: ModelConfig, load_format: str, like: str | None = None) -> str:
    """A digest of every weight; or, to compare with one from a version 1 file, a digest `like` that one."""
    digest = hashlib.sha256(repr((config.layers, config.hidden_size, config.heads, config.vocab_size)).encode())
    is_version_1 = like is not None and len(like) == _VERSION_1_LENGTH
    if load_format != "dummy":
        digest.update(_rows_of_three_tensors(config) if is_version_1 else _checksums(config))
    if lora := lora_of(config):
        digest.update(repr((lora.scales, [_checksum(config.files, lora.path, name) for name in lora.shapes])).encode())
    return digest.hexdigest()[: _VERSION_1_LENGTH if is_version_1 else 32]


def _checksums(config: ModelConfig) -> bytes:
    checkpoint = config.checkpoint()
    names = [FINAL_NORM, *TABLES[: 1 if config.tied_head else 2], *layer_tensor_names(config)]
    places = [checkpoint.find(part) for name in names for part in checkpoint.parts_of(name)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return repr(list(threads.map(partial(_checksum, config.files), *zip(*places, strict=True)))).encode()


def _checksum(files: Files, path: Path, name: str) -> int:
    """Of the values as bfloat16, the usual stored type, wherever that is exact; and otherwise as float32.

    Codes are taken as they are.
    """
    checksum = 0
    with files.open_tensors(path) as file:
        for values in file.get_tensor(name).flatten().split(_VALUES_AT_ONCE):
            if values.dtype in (torch.float16, torch.float32, torch.float64):
                rounded = values.bfloat16()
                values = rounded if torch.equal(rounded.to(values.dtype), values) else values.float()
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return checksum


def _rows_of_three_tensors(config: ModelConfig) -> bytes:
    weights = SafetensorsWeights(replace(config, dtype_name="float32"), torch.device("cpu"))
    last, hidden = f"model.layers.{config.layers - 1}", config.hidden_size
    shapes = {
        FINAL_NORM: (hidden,),
        f"{last}.self_attn.v_proj.weight": (config.kv_heads * config.head_dim, hidden),
        f"{last}.mlp.down_proj.weight": (hidden, config.intermediate_size),
    }
    return b"".join(weights.read(name, shape, (slice(8),)).numpy().tobytes() for name, shape in shapes.items())
