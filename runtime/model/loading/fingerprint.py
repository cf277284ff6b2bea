"""Tells models apart by their weights, whatever their files, names and stored types."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from runtime.model.config import ModelConfig
from runtime.model.loading.checkpoint import FINAL_NORM, HEAD
from runtime.model.loading.files import Files
from runtime.model.loading.lora import lora_of
from runtime.model.loading.tensors import model_shapes
from runtime.model.loading.weights import SafetensorsWeights

_VERSION_1_LENGTH = 16
_VALUES_AT_ONCE = 2**22


def fingerprint(config: ModelConfig, load_format: str, like: str | None = None) -> str:
    """A digest of every weight.

    `like` is a stored digest to compare it with. If that is from a version 1 file, the digest is made in the same way.
    """
    digest = hashlib.sha256(repr((config.layers, config.hidden_size, config.heads, config.vocab_size)).encode())
    is_version_1 = like is not None and len(like) == _VERSION_1_LENGTH
    if load_format != "dummy":
        digest.update(_rows_of_three_tensors(config) if is_version_1 else _checksums(config))
    if lora := lora_of(config):
        checksums = [_checksum(config.files, lora.path, name) for name in lora.shapes]
        digest.update(repr((lora.scales, checksums)).encode())
    return digest.hexdigest()[: _VERSION_1_LENGTH if is_version_1 else 32]


def _checksums(config: ModelConfig) -> bytes:
    checkpoint = config.checkpoint()
    names = [name for name in model_shapes(config) if not (name == HEAD and config.tied_head)]
    places = [checkpoint.find(part) for name in names for part in checkpoint.parts_of(name)]
    paths, stored_names = zip(*places, strict=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        checksums = list(threads.map(partial(_checksum, config.files), paths, stored_names))
    return repr(checksums).encode()


def _checksum(files: Files, path: Path, name: str) -> int:
    """A tensor's CRC, which does not depend on the float type that it was saved in.

    Floats count as bfloat16 wherever that is exact, and otherwise as float32. Codes count as they are.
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
    """All that the digest in a version 1 file covers of the weights."""
    weights = SafetensorsWeights(replace(config, dtype_name="float32"), torch.device("cpu"))
    last = f"model.layers.{config.layers - 1}"
    hidden = config.hidden_size
    shapes = {
        FINAL_NORM: (hidden,),
        f"{last}.self_attn.v_proj.weight": (config.kv_heads * config.head_dim, hidden),
        f"{last}.mlp.down_proj.weight": (hidden, config.intermediate_size),
    }
    return b"".join(weights.read(name, shape, (slice(8),)).numpy().tobytes() for name, shape in shapes.items())
