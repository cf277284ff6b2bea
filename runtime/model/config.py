"""Finds a checkpoint, reads its configuration, and refuses what the decoder cannot run."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from runtime.model.checkpoint import Checkpoint
from runtime.model.hub import locate
from runtime.model.rope import inverse_frequencies
from runtime.paged_kv.cache import KVLayout
from runtime.stored import check_types, read_json

logger = logging.getLogger(__name__)

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class ModelConfig:
    """Plain values only, so that it can be sent to a worker, which then needs no transformers."""

    name: str
    folder: str
    dtype_name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context: int
    norm_eps: float
    rope: dict[str, Any]
    qk_norm: bool
    biased: list[str]  # the projections that have a bias
    tied_head: bool
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def layer_bytes(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return (attention + 3 * self.intermediate_size) * self.hidden_size * self.dtype.itemsize

    @property
    def head_bytes(self) -> int:
        return self.vocab_size * self.hidden_size * self.dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        return self.layers * self.layer_bytes + (1 if self.tied_head else 2) * self.head_bytes

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.folder, self.tied_head)

    def kv_layout(self, block_size: int, layers: int | None = None) -> KVLayout:
        return KVLayout(layers or self.layers, self.kv_heads, self.head_dim, self.dtype, block_size)


def load_config(
    model: str,
    dtype: str = "auto",
    max_model_len: int | None = None,
    longest: int = 2**31,
    load_format: str = "dummy",
) -> ModelConfig:
    """`max_model_len` must be within the model's context; `longest` only caps it.

    Unless `load_format` is dummy, the stored weights have the last word, as in transformers.
    """
    import transformers

    folder = locate(model)
    raw = read_json(folder / "config.json")
    family = raw.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"{model} is a {family!r} model; the supported families are {', '.join(FAMILIES)}")
    if raw.get("quantization_config"):
        raise ValueError(f"{model} is quantised, which is not supported")
    _check_fields(raw, folder / "config.json")
    # A base model's weights are a causal model's, if its head is tied.
    if not all(name.endswith("ForCausalLM") or "For" not in name for name in raw.get("architectures") or ()):
        raise ValueError(f"{model} is a {raw['architectures'][0]}, not a causal language model")
    try:
        hf = transformers.CONFIG_MAPPING[family].from_dict(raw)
    except Exception as error:  # its validation raises several unrelated types
        raise ValueError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from error

    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    rope, context = dict(hf.rope_parameters), hf.max_position_embeddings
    if rope["rope_type"] == "yarn":
        original = rope.setdefault("original_max_position_embeddings", context)
        rope["factor"] = rope.get("factor") or context / original
        context = max(context, int(original * rope["factor"]))
    try:
        inverse_frequencies(rope, head_dim)  # refuses an unknown kind now, before any weights load
    except (KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{folder / 'config.json'} is not valid: rope_parameters is {rope}: {error!r}") from error
    if max_model_len is not None and max_model_len > context:
        raise ValueError(f"max_model_len {max_model_len} is beyond the {context} positions of {model}")
    context = max_model_len or min(context, longest)
    _refuse_unsupported(model, hf, context)

    generation_file = folder / "generation_config.json"
    try:
        generation = read_json(generation_file) if generation_file.exists() else {}
    except ValueError as error:
        _warn_once(f"{error}; it is left out, as in transformers")
        generation = {}
    check_types(generation, {"eos_token_id": int | list[int] | None}, generation_file)
    eos: int | list[int] = next(
        (ids for ids in (generation.get("eos_token_id"), hf.eos_token_id) if ids is not None), []
    )
    stored_dtype = str(hf.dtype).removeprefix("torch.")
    config = ModelConfig(
        name=model,
        folder=str(folder.absolute()),
        dtype_name=dtype if dtype != "auto" else stored_dtype if stored_dtype in DTYPES else "float32",
        layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=hf.vocab_size,
        context=context,
        norm_eps=hf.rms_norm_eps,
        rope=rope,
        qk_norm=family == "qwen3",
        biased=_biased_projections(family, hf),
        tied_head=hf.tie_word_embeddings,
        eos_token_ids=[token for token in ([eos] if isinstance(eos, int) else eos) if 0 <= token < hf.vocab_size],
        sampling_defaults=_sampling_defaults(generation),
    )
    return config if load_format == "dummy" else _as_stored(config)


def _check_fields(raw: dict[str, Any], path: Path) -> None:
    check_types(raw, {"architectures": list[str] | None} | dict.fromkeys(_SIZES, int | None), path)
    for name in _SIZES:
        if raw.get(name) is not None and raw[name] < 1:
            raise ValueError(f"{path} is not valid: {name} must be at least 1, not {raw[name]}")
    for name in ("rope_scaling", "rope_parameters"):
        check_types(raw, {name: dict[str, Any] | None}, path)
        numbers = "factor", "rope_theta", "original_max_position_embeddings"
        check_types(raw.get(name) or {}, dict.fromkeys(numbers, float | None), path)


def _as_stored(config: ModelConfig) -> ModelConfig:
    checkpoint = config.checkpoint()
    if config.tied_head and checkpoint.has_a_head_of_its_own():
        _warn_once(f"{config.name} says that its head is tied, but stores another one, which is used")
        config = replace(config, tied_head=False)
    if (stored_layers := checkpoint.layers()) > config.layers:
        _warn_once(f"{config.name} stores {stored_layers} layers, and its config.json uses only {config.layers}")
    return config


@functools.lru_cache(maxsize=2)  # a job reads its config twice
def _warn_once(message: str) -> None:
    logger.warning("warning: %s", message)


def _refuse_unsupported(model: str, hf: Any, context: int) -> None:
    if hf.hidden_act not in ("silu", "swish"):
        raise ValueError(f"{model} uses the activation {hf.hidden_act!r}; only silu is supported")
    if hf.num_attention_heads % hf.num_key_value_heads:
        raise ValueError(f"{model} has {hf.num_attention_heads} heads, not a multiple of its KV heads")
    window = getattr(hf, "sliding_window", None) if hf.model_type != "llama" else None
    if window and window < context and "sliding_attention" in getattr(hf, "layer_types", ["sliding_attention"]):
        raise ValueError(
            f"{model} uses a sliding window of {window} tokens, which is not supported; "
            f"max_model_len={window} keeps every request inside it"
        )


def _biased_projections(family: str, hf: Any) -> list[str]:
    if family == "qwen2":
        return ["q_proj", "k_proj", "v_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if family != "mistral" and hf.attention_bias else []
    return attention + (["gate_proj", "up_proj", "down_proj"] if family == "llama" and hf.mlp_bias else [])


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in _SAMPLING_DEFAULTS if generation.get(name) is not None}
    if generation.get("max_new_tokens"):
        defaults["max_tokens"] = generation["max_new_tokens"]
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
