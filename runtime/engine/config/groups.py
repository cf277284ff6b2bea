"""The engine's options, in groups. Each is a keyword of `LLM` and `AsyncLLM`, and a flag of the commands.

A part of the engine names the group that it reads as its parameter's type, so the type checker keeps it from the rest.
The first line of a group's docstring is its title in `--help`.
"""

from dataclasses import dataclass
from typing import Any

from runtime.checks import SEED, Check, check_flag, described, integer, number, shown

MAX_DEPTH = 16
SCRIPTED = "scripted"  # the name of an emulated card's adapter
# vLLM's scripts name a checkpoint's own scheme as `quantization`. Each of these begins with that scheme's name.
_STORED_SCHEMES = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fp8", "modelopt")
_COUNT = integer(1, 2**31 - 1)
_COUNT_OR_ZERO = integer(0, 2**31 - 1)


def _name(option: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"{option} must be a name, not {shown(value)}")
    return value


def _auto_or(check: Check) -> Check:
    return lambda option, value: value if value == "auto" else check(option, value)


def _one_of(default: str | None, help: str, *names: str, **other_spellings: str) -> Any:
    choices = (*names, *other_spellings)

    def check(option: str, value: Any) -> str:
        if value not in choices:
            raise ValueError(f"{option} must be one of {', '.join(choices)}, not {shown(value)}")
        return other_spellings.get(value) or str(value)

    return described(default, help, check, choices=choices)


@dataclass(frozen=True)
class ModelOptions:
    """The model"""

    model: str = described(None, "a hub name, or a folder with config.json and safetensors", _name)
    revision: str | None = described(None, "a branch, tag or commit of the model on the hub", _name)
    dtype: str = _one_of(
        "auto", "auto is the checkpoint's", "auto", "float32", "bfloat16", "float16", half="float16", float="float32"
    )
    load_format: str = _one_of("safetensors", "dummy makes random weights", "safetensors", "dummy", auto="safetensors")
    max_model_len: int | None = described(
        None, "the most tokens in a prompt and its output; default: the model's", _COUNT
    )
    lora: str | None = described(None, "a PEFT adapter, to merge into the weights as they load", _name)
    quantization: str | None = _one_of(
        None, "quantise a float checkpoint's weights as they load", "int8", "int4", *_STORED_SCHEMES
    )
    kv_cache_dtype: str = _one_of("auto", "auto is the model's dtype", "auto", "int8")
    tokenizer: str | None = described(None, "a hub name or a folder; default: the model's", _name)
    chat_template: str | None = described(None, "a Jinja template, or its file; default: the tokenizer's", _name)
    logprobs_mode: str = _one_of(
        "raw_logprobs",
        "processed_logprobs come after penalties, temperature and filters",
        "raw_logprobs",
        "processed_logprobs",
    )
    seed: int | None = described(None, "requests with no seed get theirs from it, in the order that they come", SEED)


@dataclass(frozen=True)
class DeviceOptions:
    """Devices and parallelism"""

    device: str = described(
        "auto", "auto, cpu, cuda, cuda:N or emulated:CARD; or one for each worker, separated by commas", _name
    )
    pipeline_parallel_size: int = described(1, "stages that the layers are split over", _COUNT)
    tensor_parallel_size: int = described(1, "shards that each layer is split over", _COUNT)
    data_parallel_size: int = described(1, "replicas of the whole layout, each with a scheduler process", _COUNT)
    enforce_eager: bool = described(False, "do not use CUDA graphs", check_flag)
    batch_invariant: bool = described(
        False,
        "the same tokens and logprobs in any batch on GPUs and shards too, at a cost in speed",
        check_flag,
    )
    scripted_acceptance: float | None = described(
        None, "on emulated cards: the chance that a draft is right; default: 0.7, or the record's", number(0, 1)
    )
    scripted_drafts: str | None = described(
        None, "on emulated cards: a record of how drafts miss, from outrider bench draft_record", _name
    )
    emulated_slowdown: float | None = described(
        None, "on emulated cards: run this many times as slowly, so that few cores carry many cards", number(1, 1e4)
    )

    @property
    def ranks(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    def _are_emulated(self) -> list[bool]:
        return [name.strip().startswith("emulated:") for name in self.device.split(",")]

    @property
    def emulated(self) -> bool:
        return any(self._are_emulated())


@dataclass(frozen=True)
class CacheOptions:
    """The KV cache"""

    block_size: int = described(16, "tokens in a KV block", _COUNT)
    enable_prefix_caching: bool = described(True, "reuse the KV of prompts that begin alike", check_flag)
    kv_cache_tokens: int | None = described(None, "KV capacity of each worker; default: from free memory", _COUNT)
    gpu_memory_utilization: float = described(
        0.9, "the share of a GPU's memory that the engine may take", number(0.01, 1)
    )
    host_kv_gb: float | None = described(
        None, "size of the host KV store, which then keeps evicted prefixes and preempted requests", number(1e-9, 1e9)
    )
    dma_placement: str | None = _one_of(
        None, "where copies are submitted; default: process on a GPU, else thread", "process", "thread"
    )


@dataclass(frozen=True)
class SchedulerOptions:
    """Scheduling"""

    max_num_seqs: int | None = described(
        None, "the most sequences in a batch; default: 128, or more on a large GPU", _COUNT
    )
    max_num_batched_tokens: int | None = described(
        None,
        "the most tokens in a forward, so longer prompts are chunked; default: 2048, or more on a large GPU",
        _COUNT,
    )
    lookahead: str | None = _one_of(
        None, "delay admissions that would lead to evictions; default: on with a length predictor", "on", "off"
    )


@dataclass(frozen=True)
class SpeculationOptions:
    """Speculation"""

    draft_model: str | None = described(
        None,
        "speculate with this model, EAGLE-3 or DFlash head, the checkpoint's own head (mtp), or prompt lookup (ngram)",
        _name,
    )
    num_speculative_tokens: int | str = described("auto", "drafts in a round, or auto", _auto_or(integer(0, MAX_DEPTH)))
    draft_quantization: str = _one_of(
        "auto", "of the draft model's weights; auto is int8, unless it is tiny", "auto", "none", "int8", "int4"
    )
    draft_vocab_size: int | None = described(
        None, "the tokens that a draft model's or an adapter's head covers; default: at least a quarter", _COUNT
    )
    adapter: str | None = described(None, "a folder from outrider train; turns speculative parallelism on", _name)
    drop_ratio: float | str = described(
        "auto", "the share of the least confident drafts to drop, or auto", _auto_or(number(0, 1))
    )


@dataclass(frozen=True)
class PoolOptions:
    """Pools of draft and target workers"""

    draft_workers: int = described(0, "processes in the draft pool", _COUNT_OR_ZERO)
    target_workers: int = described(0, "processes in the target pool", _COUNT_OR_ZERO)
    pool_policy: str = described("pooled", "pooled, paired, colocated, or your own module:Class", _name)
    pool_residency: str = _one_of("on", "off reloads all KV each round, as the paper does", "on", "off")
    draft_ahead: str = _one_of(
        "auto",
        "draft for a round's likeliest outcomes while it is verified; auto does while that pays",
        "auto",
        "on",
        "off",
    )
    draft_max_num_seqs: int | None = described(
        None, "the most sequences in a draft batch; default: from the profile", _COUNT
    )
    service_interval_ms: float | None = described(
        None, "how soon a request should get its next stage; default: from the profile", number(0, 1e9)
    )
    batch_slack_ms: float | None = described(
        None, "how much longer it may wait for a fuller batch; default: from the profile", number(0, 1e9)
    )

    @property
    def pooled(self) -> bool:
        return self.draft_workers > 0
