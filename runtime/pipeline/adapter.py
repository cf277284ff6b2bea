"""An adapter's folder. `model/drafters/adapter.py` runs what it holds."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runtime.model.chunk import LENGTH_THRESHOLDS
from runtime.model.config import ModelConfig
from runtime.model.loading.files import Files
from runtime.model.loading.fingerprint import fingerprint
from runtime.pipeline.splitting import exit_layer_for
from runtime.stored import Format, check_types

CONFIG_FILE = "adapter.json"
WEIGHTS_FILE = "adapter.safetensors"
_FORMAT = Format("outrider-adapter", version=2)


def adapter_paths(folder: str) -> list[Path]:
    return [Path(folder).expanduser() / name for name in (CONFIG_FILE, WEIGHTS_FILE)]


@dataclass
class AdapterConfig:
    model: str
    fingerprint: str
    stages: int
    exit_layer: int  # the layers before the adapter
    length_cutoffs: list[float] = field(default_factory=list)  # A length predictor has one for each threshold.
    length_precisions: list[float] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)  # held-out figures from training
    like_layer: int = 0  # The adapter's layer is of the same kind as this layer of the model.

    def to_json(self) -> str:
        return json.dumps(_FORMAT.stamp(asdict(self)), indent=2) + "\n"

    @classmethod
    def read(cls, folder: str | Path, files: Files | None = None) -> "AdapterConfig":
        path = Path(folder).expanduser() / CONFIG_FILE
        stored = _FORMAT.fields((files or Files()).read_json(path), path)
        check_types(stored, cls.__annotations__, path)
        try:
            adapter = cls(**stored)
        except TypeError as error:
            raise ValueError(f"{path} is not valid: {error}") from error
        for name, least in (("stages", 2), ("exit_layer", 1)):
            if stored[name] < least:
                raise ValueError(f"{path} is not valid: {name} must be at least {least}, not {stored[name]}")
        count = len(LENGTH_THRESHOLDS)
        lengths = len(adapter.length_cutoffs), len(adapter.length_precisions)
        if lengths not in ((0, 0), (count, count)):
            raise ValueError(f"{path} is not valid: length_cutoffs and length_precisions need {count} each")
        return adapter

    @classmethod
    def scripted(cls, config: ModelConfig, stages: int) -> "AdapterConfig":
        """The adapter of an emulated card."""
        like_layer = min(config.attention_layers, default=0)
        exit_layer = exit_layer_for(config, stages)
        return cls(config.name, fingerprint(config, "dummy"), stages, exit_layer, like_layer=like_layer)

    def check(self, config: ModelConfig, load_format: str, stages: int) -> None:
        if self.fingerprint != fingerprint(config, load_format, like=self.fingerprint):
            raise ValueError(f"the adapter was trained for {self.model}, and {config.name} has other weights")
        if not 0 <= self.like_layer < config.layers:
            raise ValueError(f"the adapter's like_layer is {self.like_layer}, and the model has {config.layers} layers")
        if not config.kinds[self.like_layer].has_kv:
            raise ValueError(f"the adapter's like_layer is {self.like_layer}, which has no attention of its own")
        if self.stages != stages:
            raise ValueError(f"the adapter was trained for {self.stages} pipeline stages, not {stages}")
