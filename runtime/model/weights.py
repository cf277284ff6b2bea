"""Sources of weights. Each gives one tensor at a time, so loading never holds a second copy of the model."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import first_line
from runtime.model.config import ModelConfig
from runtime.stored import read_json

Part = tuple[slice, ...]
WHOLE: Part = (slice(None),)


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        """`part` of the tensor `name`, which must have `shape`, contiguous and in the model's dtype."""


class SafetensorsWeights:
    def __init__(self, config: ModelConfig, device: torch.device, file: Path | None = None) -> None:
        self._config, self._device, self._file = config, device, file
        index = Path(config.folder) / "model.safetensors.index.json"
        self._shards: dict[str, str] = read_json(index).get("weight_map", {}) if index.exists() and not file else {}

    def _path(self, name: str) -> Path:
        model, folder = self._config.name, Path(self._config.folder)
        if self._shards and name not in self._shards:
            raise ValueError(f"{model} has no tensor {name}")
        filename = self._shards.get(name, "model.safetensors")
        if (folder / filename).exists():
            return folder / filename
        if Path(model).expanduser().is_dir():
            raise ValueError(f"{model} has no {filename}; only safetensors weights are read")
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(model, filename, revision=folder.name))
        except Exception as error:  # the hub client's errors share no base class
            raise ValueError(f"cannot download {filename} of {model}: {first_line(error)}") from error

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        path = self._file or self._path(name)
        try:
            # Mapped anew for each tensor, so that the pages already read leave the process.
            with safe_open(path, "pt") as file:
                if name not in set(file.keys()):
                    raise ValueError(f"{path} has no tensor {name}")
                stored = file.get_slice(name)
                if tuple(stored.get_shape()) != shape:
                    raise ValueError(f"{name} in {path} has shape {stored.get_shape()}, not {list(shape)}")
                if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise ValueError(f"{name} in {path} is {stored.get_dtype()}; quantised weights are not supported")
                return stored[part].to(self._device, self._config.dtype, copy=True).contiguous()
        except (SafetensorError, OSError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


class DummyWeights:
    """Random weights that depend only on their names, so every worker and shard sees the same model."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._dtype, self._device = config.dtype, device

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        tensor = torch.ones(shape, dtype=self._dtype, device=self._device)
        if "norm" not in name and not tensor.is_meta:
            bound = shape[-1] ** -0.5
            tensor.uniform_(
                -bound, bound, generator=torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            )
        return tensor if part == WHOLE else tensor[part].clone(memory_format=torch.contiguous_format)


def fingerprint(config: ModelConfig, load_format: str) -> str:
    """Tells models apart, fine-tunes included, by a few rows of their weights. It ignores names and dtypes."""
    digest = hashlib.sha256(repr((config.layers, config.hidden_size, config.heads, config.vocab_size)).encode())
    if load_format != "dummy":
        weights = SafetensorsWeights(replace(config, dtype_name="float32"), torch.device("cpu"))
        last, hidden = f"model.layers.{config.layers - 1}", config.hidden_size
        for name, shape in {
            "model.norm.weight": (hidden,),
            f"{last}.self_attn.v_proj.weight": (config.kv_heads * config.head_dim, hidden),
            f"{last}.mlp.down_proj.weight": (hidden, config.intermediate_size),
        }.items():
            digest.update(weights.read(name, shape, (slice(8),)).numpy().tobytes())
    return digest.hexdigest()[:16]


def open_weights(config: ModelConfig, load_format: str, device: torch.device) -> Weights:
    return (DummyWeights if load_format == "dummy" else SafetensorsWeights)(config, device)
