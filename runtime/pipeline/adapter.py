"""The drafting adapter and the length predictor: their folder, and running them on a first stage.

    x = h + linear(norm(h));  x = decoder_layer(x);  draft logits = frozen_head(norm(x))

The paper's adapter has only the attention half of the layer.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.engine.lookahead import THRESHOLDS
from runtime.kernels import NO_TOKEN, Norm
from runtime.model.chunk import Chunk
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.fingerprint import fingerprint
from runtime.model.runner import Runner
from runtime.model.weights import Weights
from runtime.paged_kv.cache import allocate_cache
from runtime.stored import Format, check_types

CONFIG_FILE, WEIGHTS_FILE = "adapter.json", "adapter.safetensors"
_FORMAT = Format("outrider-adapter", version=2)
PREDICTOR_WIDTH = 512


@dataclass
class AdapterConfig:
    model: str
    fingerprint: str
    stages: int
    exit_layer: int  # the layers before the adapter
    length_cutoffs: list[float] = field(default_factory=list)  # for each threshold; empty with no predictor
    length_precisions: list[float] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)  # held-out figures from training
    like_layer: int = 0  # the model's layer whose kind the adapter's has

    def to_json(self) -> str:
        return json.dumps(_FORMAT.stamp(asdict(self)), indent=2) + "\n"

    @classmethod
    def read(cls, folder: str | Path) -> "AdapterConfig":
        path = Path(folder).expanduser() / CONFIG_FILE
        stored = _FORMAT.read(path)
        check_types(stored, cls.__annotations__, path)
        try:
            adapter = cls(**stored)
        except TypeError as error:
            raise ValueError(f"{path} is not valid: {error}") from error
        for name, least in (("stages", 2), ("exit_layer", 1)):
            if stored[name] < least:
                raise ValueError(f"{path} is not valid: {name} must be at least {least}, not {stored[name]}")
        if {len(adapter.length_cutoffs), len(adapter.length_precisions)} not in ({0}, {len(THRESHOLDS)}):
            raise ValueError(f"{path} is not valid: length_cutoffs and length_precisions need {len(THRESHOLDS)} each")
        return adapter

    def check(self, config: ModelConfig, load_format: str, stages: int) -> None:
        if self.fingerprint != fingerprint(config, load_format, like=self.fingerprint):
            raise ValueError(f"the adapter was trained for {self.model}, and {config.name} has other weights")
        if not 0 <= self.like_layer < config.layers:
            raise ValueError(f"the adapter's like_layer is {self.like_layer}, and the model has {config.layers} layers")
        if self.stages != stages:
            raise ValueError(f"the adapter was trained for {self.stages} pipeline stages, not {stages}")


def predictor_shapes(hidden_size: int) -> list[tuple[int, int]]:
    width = PREDICTOR_WIDTH
    return [(width, hidden_size + 2), (width, width), (len(THRESHOLDS), width)]


def length_inputs(hidden: Tensor, counts: Tensor) -> Tensor:
    """The first stage's output, and `counts`: [rows, 2] the tokens of the prompt, and of the answer so far.

    The paper has no counts. A hidden state holds them only vaguely.
    """
    return torch.cat([F.rms_norm(hidden.float(), hidden.shape[-1:]), (counts.clamp(0, 1024) + 4).log()], dim=1)


def length_logits(x: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """[rows, thresholds]: whether the answer ends within that many tokens."""
    for weight, bias in layers[:-1]:
        x = F.gelu(F.linear(x, weight, bias))
    return F.linear(x, *layers[-1])


class AdapterLayer:
    """Its weights, on the kernels of `stage`, whose head it shares. Training runs this on the reference kernels."""

    def __init__(self, stage: Stage, weights: Weights, like_layer: int) -> None:
        config, self._kernels = stage.config, stage.kernels
        self._norm = Norm(weights.read("input_norm.weight", (config.hidden_size,)).float(), config.norm_eps)
        self._linear = stage.kernels.pack(weights.read("input.weight", (config.hidden_size, config.hidden_size)))
        layer = stage.load_layer(weights, "layer", config.kinds[like_layer])
        self.stage = stage.with_layers([layer], stage.load_norm(weights, "norm.weight"))

    def inputs(self, exit_hidden: Tensor) -> Tensor:
        return exit_hidden + self._kernels.linear(exit_hidden, self._linear, self._norm)


class Adapter:
    """Has one KV layer of its own, addressed by the first stage's block tables."""

    def __init__(self, first: Runner, weights: Weights, like_layer: int, predicts_length: bool) -> None:
        self._layer, config = AdapterLayer(first.stage, weights, like_layer), first.stage.config
        cache = allocate_cache(config.kv_layout(first.block_size, 1), first.num_blocks, first.device)
        self.runner = Runner(self._layer.stage, cache)
        self._predictor = [
            (
                weights.read(f"length.{index}.weight", shape).float(),
                weights.read(f"length.{index}.bias", shape[:1]).float(),
            )
            for index, shape in enumerate(predictor_shapes(config.hidden_size) if predicts_length else [])
        ]

    def forward(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Tensor:
        return self.runner.forward(chunks, hidden=self._layer.inputs(exit_hidden))

    def draft(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> list[tuple[int, float, list[float]] | None]:
        """For each chunk that samples: the draft of its next token, the draft's logprob, and the length scores."""
        # One draft, for the last row, on the target's own noise.
        wanted = [
            chunk._replace(
                sampled=min(chunk.sampled, 1), scored=(), rule=chunk.rule._replace(logprobs=0, prompt_logprobs=None)
            )
            for chunk in chunks
        ]
        hidden = self.forward(wanted, exit_hidden)
        samples = self.runner.sample(hidden, wanted).send()
        lengths: list[list[float]] = [[] for _ in chunks]
        if self._predictor:
            last_rows = torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
            counts = torch.tensor([(chunk.rule.prompt_len, chunk.end - chunk.rule.prompt_len) for chunk in chunks])
            inputs = length_inputs(exit_hidden[last_rows.to(hidden.device)], counts.to(hidden.device))
            lengths = length_logits(inputs, self._predictor).sigmoid().tolist()
        draws, _ = samples.read()
        return [
            (draw.tokens[0], draw.scores[0].logprob, scores) if draw.tokens and draw.tokens[0] != NO_TOKEN else None
            for draw, scores in zip(draws, lengths, strict=True)
        ]
