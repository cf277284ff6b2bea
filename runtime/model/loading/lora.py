"""Merges a PEFT adapter into the weights as they load: W + scale * B A, and any modules that it saved whole."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from runtime.model.config import DTYPES, ModelConfig
from runtime.model.loading.checkpoint import EMBEDDING, HEAD, NOT_TEXT, TABLES
from runtime.model.loading.hub import fetch
from runtime.model.loading.tensors import model_shapes, name_in_checkpoint
from runtime.model.loading.weights import DummyWeights, OverriddenWeights, SafetensorsWeights, Weights
from runtime.model.weight_updates.update_file import mapped, read_index
from runtime.stored import check_types, read_json

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# The ending of a name in the adapter's file says which of a module's tensors it changes, and as which term of the sum.
_ENDINGS = {
    "lora_A.weight": ("weight", "A"),
    "lora_B.weight": ("weight", "B"),
    "lora_embedding_A": ("weight", "embedding A"),
    "lora_embedding_B": ("weight", "embedding B"),
    "lora_magnitude_vector": ("weight", "magnitudes"),
    "lora_B.bias": ("bias", "shift"),
    "base_layer.weight": ("weight", "base"),
    "base_layer.bias": ("bias", "base"),
    "weight": ("weight", "saved"),
    "bias": ("bias", "saved"),
}
_NOT_MERGEABLE = (
    "alora_invocation_tokens", "layer_replication", "trainable_token_indices", "use_qalora",
    "use_bdlora", "arrow_config", "kasa_config", "fan_in_fan_out",
)  # fmt: skip
_SAME_BASE = (True, False, "gaussian", "eva", "orthogonal")  # The other initialisations change the base.


def base_model_of(folder: Path) -> str:
    settings = read_json(folder / PEFT_CONFIG)
    check_types(settings, {"base_model_name_or_path": str}, folder / PEFT_CONFIG, required=True)
    return settings["base_model_name_or_path"]


class Lora:
    def __init__(self, name: str, folder: Path, config: ModelConfig) -> None:
        self._name = name
        self._files = config.files
        self._settings = config.files.read_json(folder / PEFT_CONFIG)
        self._check_settings(folder / PEFT_CONFIG)
        self.path = folder / PEFT_WEIGHTS
        if not config.files.exists(self.path):
            self.path = fetch(name, folder, PEFT_WEIGHTS)
        self.changes: dict[str, dict[str, str]] = {}  # each term's stored name, by the canonical name of a weight
        self.scales: dict[str, float] = {}
        with self._files.open_tensors(self.path) as file:
            self.shapes = {stored: tuple(file.get_slice(stored).get_shape()) for stored in sorted(file.keys())}
        for stored in self.shapes:
            if NOT_TEXT.search(stored):
                continue
            if not (ending := next((ending for ending in _ENDINGS if stored.endswith(f".{ending}")), None)):
                raise ValueError(f"the adapter {name} holds {stored}, which cannot be merged")
            module = stored.removeprefix("base_model.model.").removesuffix(f".{ending}")
            tensor, term = _ENDINGS[ending]
            target = name_in_checkpoint(config, f"{module}.{tensor}")
            self.changes.setdefault(target, {})[term] = stored
            self.scales[target] = self._scale(module)
        if config.tied_head or config.lora_unties:
            self._share_a_saved_base()

    def _share_a_saved_base(self) -> None:
        """Makes a tied table that was saved under one name, perhaps with added tokens, the base of both tables."""
        for table, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if stored := self.changes.get(table, {}).get("base"):
                self.changes.setdefault(other, {}).setdefault("base", stored)
                self.scales.setdefault(other, 1.0)

    def _check_settings(self, path: Path) -> None:
        settings = self._settings
        patterns = dict.fromkeys(("rank_pattern", "alpha_pattern"), dict[str, float] | None)
        if settings.get("peft_type") != "LORA":
            raise ValueError(f"{self._name} is a {settings.get('peft_type')} adapter; only LORA can be merged")
        check_types(settings, {"r": int, "lora_alpha": float}, path, required=True)
        check_types(settings, patterns, path)
        if settings.get("target_parameters"):
            raise ValueError(f"the adapter {self._name} changes stacked experts, which only PEFT can merge")
        if used := [name for name in _NOT_MERGEABLE if settings.get(name)]:
            raise ValueError(f"the adapter {self._name} uses {used[0]}, which cannot be merged")
        if (start := settings.get("init_lora_weights", True)) not in _SAME_BASE:
            raise ValueError(
                f"the adapter {self._name} began with {start}, which changed the base; save it as plain LoRA"
            )
        if min([settings["r"], *(settings.get("rank_pattern") or {}).values()]) < 1:
            raise ValueError(f"{path} is not valid: r and rank_pattern must be at least 1")

    def _scale(self, module: str) -> float:
        """alpha / r, or alpha / sqrt(r) in rsLoRA. A pattern may give a module its own alpha or r."""

        def setting(name: str, patterns: str) -> float:
            given = (self._settings.get(patterns) or {}).items()
            return next((value for key, value in given if re.match(rf"(.*\.)?({key})$", module)), self._settings[name])

        try:
            rank = setting("r", "rank_pattern")
            alpha = setting("lora_alpha", "alpha_pattern")
        except re.error as error:
            raise ValueError(f"the adapter {self._name} has a bad rank_pattern or alpha_pattern: {error}") from error
        return alpha / (rank**0.5 if self._settings.get("use_rslora") else rank)

    def merge(self, name: str, shape: tuple[int, ...], base: Weights) -> Tensor:
        """The whole tensor `name` with the adapter merged into it, in float32."""
        with self._files.open_tensors(self.path) as file:
            terms = {term: file.get_tensor(stored) for term, stored in self.changes[name].items()}
            terms = {term: tensor.to(base.device, torch.float32, copy=True) for term, tensor in terms.items()}
        whole = terms.get("saved", terms.get("base"))
        merged = base.read(name, shape) if whole is None else whole
        is_embedding = "embedding A" in terms  # An embedding's factors are stored transposed.
        scale = self.scales[name]
        misfit = f"the adapter {self._name} does not fit {name}, of shape {list(shape)}"
        try:
            if is_embedding:
                merged = merged.addmm(terms["embedding A"].T, terms["embedding B"].T, alpha=scale)
            elif "A" in terms or "B" in terms:
                merged = merged.addmm(terms["B"], terms["A"], alpha=scale)
            if "shift" in terms:
                merged = merged + scale * terms["shift"]
            if "magnitudes" in terms:  # DoRA gives each output's weights a learnt norm.
                input_dim = 0 if is_embedding else 1
                merged = merged * (terms["magnitudes"] / merged.norm(dim=input_dim)).unsqueeze(input_dim)
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{misfit}: {error}") from error
        if merged.shape != shape:
            raise ValueError(f"{misfit}: it gives the shape {list(merged.shape)}")
        return merged


def with_lora(config: ModelConfig, name: str, folder: Path) -> ModelConfig:
    """The config of the model with the adapter merged, which may add tokens or untie the head."""
    lora = Lora(name, folder, config)
    if unknown := lora.changes.keys() - model_shapes(config).keys():
        raise ValueError(f"the adapter {name} changes {min(unknown)}, which {config.name} does not have")
    tables = [lora.changes[table] for table in TABLES if table in lora.changes]
    # Tokens that were added for the fine-tune show in a saved table's rows.
    rows = [lora.shapes[terms[term]][0] for terms in tables for term in ("saved", "base") if term in terms]
    unties = config.tied_head and any(terms.keys() != {"base"} for terms in tables)
    return replace(
        config,
        lora=name,
        lora_folder=str(folder.absolute()),
        vocab_size=max(rows, default=config.vocab_size),
        tied_head=config.tied_head and not unties,
        lora_unties=unties,
    )


def lora_of(config: ModelConfig) -> Lora | None:
    return Lora(config.lora, Path(config.lora_folder), config) if config.lora and config.lora_folder else None


def open_weights(config: ModelConfig, load_format: str, device: torch.device) -> Weights:
    """The model's weights as they now stand: the checkpoint's, under any updates, with any adapter merged in."""
    updates = {} if config.updates_fd is None else read_index(config.updates_fd)

    def read_update(name: str, shape: tuple[int, ...]) -> Tensor:
        assert config.updates_fd is not None
        entry = updates[name]
        return torch.frombuffer(mapped(config.updates_fd, entry), dtype=DTYPES[entry.dtype_name]).view(shape)

    def base(config: ModelConfig) -> Weights:
        stored = DummyWeights(config, device) if load_format == "dummy" else SafetensorsWeights(config, device)
        return OverriddenWeights(stored, updates, read_update)

    if not (lora := lora_of(config)):
        return base(config)
    already_merged = {name for name, entry in updates.items() if entry.is_merged}
    merge = partial(lora.merge, base=base(replace(config, dtype_name="float32")))
    return OverriddenWeights(base(config), lora.changes.keys() - already_merged, merge)


def paths_of(config: ModelConfig, load_format: str) -> list[Path]:
    """The paths of all the files that `open_weights` may read."""
    of_lora = [Path(config.lora_folder, name) for name in (PEFT_CONFIG, PEFT_WEIGHTS)] if config.lora_folder else []
    return of_lora + ([] if load_format == "dummy" else config.checkpoint().paths)
