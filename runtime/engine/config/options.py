"""Engine options, defined once: keywords of `LLM` and `AsyncLLM`, and flags of the commands."""

import difflib
import os
from dataclasses import dataclass, fields
from typing import Any

from runtime.engine.config.vllm_options import own_keywords
from runtime.model.sampling.params import check_flag, check_integer, check_number, described, shown

MAX_DEPTH = 16
_AUTO_DEPTH = 7
_EMULATED, _SCRIPTED_ACCEPTANCE = "emulated:", 0.7
SCRIPTED = "scripted"  # the adapter of an emulated card
_OTHER_SPELLINGS = {"dtype": {"half": "float16", "float": "float32"}, "load_format": {"auto": "safetensors"}}
# Each stands for a checkpoint's own scheme, whose name it begins with.
_STORED_SCHEMES = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fp8", "modelopt")


@dataclass(frozen=True)
class EngineOptions:
    model: str = described(None, "a hub name, or a folder with config.json and safetensors")
    dtype: str = described(
        "auto", "auto is the checkpoint's", choices=("auto", "float32", "bfloat16", "float16", "half", "float")
    )
    device: str = described(
        "auto", "auto, cpu, cuda, cuda:N or emulated:CARD; or one for each worker, separated by commas"
    )
    load_format: str = described("safetensors", "dummy makes random weights", choices=("safetensors", "auto", "dummy"))
    max_model_len: int | None = described(None, "the most tokens in a prompt and its output; default: the model's")
    max_num_seqs: int | None = described(None, "the most sequences in a batch; default: 128, or more on a large GPU")
    max_num_batched_tokens: int | None = described(
        None, "the most tokens in a forward, so longer prompts are chunked; default: 2048, or more on a large GPU"
    )
    block_size: int = described(16, "tokens in a KV block")
    enable_prefix_caching: bool = described(True, "reuse the KV of prompts that begin alike")
    enforce_eager: bool = described(False, "do not use CUDA graphs")
    kv_cache_tokens: int | None = described(None, "KV capacity of each worker; default: from free memory")
    gpu_memory_utilization: float = described(0.9, "the share of a GPU's memory that the engine may take")
    draft_model: str | None = described(
        None, "speculate with this model or EAGLE-3 head, the checkpoint's own head (mtp), or prompt lookup (ngram)"
    )
    num_speculative_tokens: int | str = described("auto", "drafts in a round, or auto")
    draft_workers: int = described(0, "processes in the draft pool", least=0)
    target_workers: int = described(0, "processes in the target pool", least=0)
    pool_policy: str = described("pooled", "pooled, paired, colocated, or your own module:Class")
    pool_residency: str = described("on", "off reloads all KV each round, as the paper does", choices=("on", "off"))
    draft_max_num_seqs: int | None = described(None, "the most sequences in a draft batch; default: from the profile")
    service_interval_ms: float | None = described(
        None, "how soon a request should get its next stage; default: from the profile"
    )
    batch_slack_ms: float | None = described(
        None, "how much longer it may wait for a fuller batch; default: from the profile"
    )
    host_kv_gb: float | None = described(
        None, "size of the host KV store; with it, one device also preempts by swapping", least=1e-9
    )
    dma_placement: str | None = described(
        None, "where copies are submitted; default: process on a GPU, else thread", choices=("process", "thread")
    )
    pipeline_parallel_size: int = described(1, "stages that the layers are split over")
    tensor_parallel_size: int = described(1, "shards that each layer is split over")
    adapter: str | None = described(None, "a folder from runtime.train; turns speculative parallelism on")
    drop_ratio: float | str = described("auto", "the share of the least confident drafts to drop, or auto")
    lookahead: str | None = described(
        None,
        "delay admissions that would lead to evictions; default: on with a length predictor",
        choices=("on", "off"),
    )
    lora: str | None = described(None, "a PEFT adapter, to merge into the weights as they load")
    data_parallel_size: int = described(1, "replicas of the whole layout, each with a scheduler process")
    scripted_acceptance: float | None = described(
        None, "on emulated cards: the chance that a draft is right; default: 0.7"
    )
    quantization: str | None = described(
        None, "quantise a float checkpoint's weights as they load", choices=("int8", "int4", *_STORED_SCHEMES)
    )
    kv_cache_dtype: str = described("auto", "auto is the model's dtype", choices=("auto", "int8"))
    draft_quantization: str = described(
        "auto",
        "of the draft model's weights; auto is int8, unless it is tiny",
        choices=("auto", "none", "int8", "int4"),
    )
    draft_vocab_size: int | None = described(
        None, "the tokens that a draft model's or an adapter's head covers; default: at least a quarter"
    )
    revision: str | None = described(None, "a branch, tag or commit of the model on the hub")
    tokenizer: str | None = described(None, "a hub name or a folder; default: the model's")
    chat_template: str | None = described(None, "a Jinja template, or its file; default: the tokenizer's")
    seed: int | None = described(None, "requests with no seed get theirs from it, in the order that they come")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "EngineOptions":
        """It takes vLLM's too. None stands for an option's default."""
        known = [option.name for option in fields(cls)]
        keywords = own_keywords(keywords)
        for name in keywords.keys() - set(known):
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"unknown option {name!r}{hint}")
        given = {name: value for name, value in keywords.items() if value is not None}
        if str(given.get("dtype")).startswith("torch."):
            given["dtype"] = str(given["dtype"]).removeprefix("torch.")
        return cls(**{name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in given.items()})

    def __post_init__(self) -> None:
        for option in fields(self):
            name = option.name
            value = getattr(self, option.name)
            choices = option.metadata.get("choices")
            if value is None and option.default is None and name != "model":
                continue
            if choices and value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {shown(value)}")
            if option.type in (str, str | None) and not (isinstance(value, str) and value):
                raise ValueError(f"{name} must be a name, not {shown(value)}")
            if value in _OTHER_SPELLINGS.get(name, ()):
                object.__setattr__(self, name, _OTHER_SPELLINGS[name][value])
            if name == "seed":
                check_integer(name, value, -(2**63), 2**64 - 1)
            elif option.type in (int, int | None):
                check_integer(name, value, option.metadata.get("least", 1), 2**31 - 1)
            if option.type == float | None:
                check_number(name, value, option.metadata.get("least", 0), 1e9)
            if option.type is bool:
                check_flag(name, value)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise ValueError(f"kv_cache_tokens must be at least one block of {self.block_size}")
        if self.num_speculative_tokens != "auto":
            check_integer("num_speculative_tokens", self.num_speculative_tokens, 0, MAX_DEPTH)
        if self.drop_ratio != "auto":
            check_number("drop_ratio", self.drop_ratio, 0, 1)
        self._check_combination()
        self._check_emulation()

    def _check_emulation(self) -> None:
        if self.scripted_acceptance is not None:
            check_number("scripted_acceptance", self.scripted_acceptance, 0, 1)
        if not self.emulated:
            if self.scripted_acceptance is not None:
                raise ValueError("scripted_acceptance needs an emulated device, such as emulated:h100")
        elif not all(name.strip().startswith(_EMULATED) for name in self.device.split(",")):
            raise ValueError("emulated devices cannot be mixed with real ones")
        elif self.load_format != "dummy":
            raise ValueError("an emulated card has no weights, so it needs load_format dummy")
        elif self.adapter not in (None, SCRIPTED):
            raise ValueError(f"an emulated card has no weights, so its adapter must be {SCRIPTED}")

    @property
    def emulated(self) -> bool:
        return any(name.strip().startswith(_EMULATED) for name in self.device.split(","))

    @property
    def acceptance_script(self) -> float | None:
        if not self.emulated:
            return None
        return _SCRIPTED_ACCEPTANCE if self.scripted_acceptance is None else self.scripted_acceptance

    def _check_combination(self) -> None:
        self._needs("draft_model", "num_speculative_tokens", "draft_workers", "draft_quantization")
        if self.draft_vocab_size and not (self.adapter or self.draft_model):
            raise ValueError("draft_vocab_size needs draft_model or adapter")
        if self.draft_model == "ngram" and (self.draft_vocab_size or self._is_set("draft_quantization")):
            raise ValueError("draft_quantization and draft_vocab_size need a model to draft with, not ngram")
        self._needs("draft_workers", "target_workers", "pool_policy", "pool_residency", "draft_max_num_seqs")
        self._needs("draft_workers", "service_interval_ms", "batch_slack_ms")
        self._needs("target_workers", "draft_workers")
        if self.adapter and os.path.exists(os.path.join(os.path.expanduser(self.adapter), "adapter_config.json")):
            raise ValueError(f"{self.adapter} is a PEFT adapter; give it as lora (--lora), not as adapter")
        self._needs("pipeline_parallel_size", "adapter")
        self._needs("adapter", "drop_ratio")
        if self.pooled:
            if self.draft_model == "ngram" or self.num_speculative_tokens == 0:
                raise ValueError("draft workers need a draft model and at least one speculative token")
            if self.pool_policy in ("paired", "colocated") and self.draft_workers != self.target_workers:
                raise ValueError(f"pool_policy {self.pool_policy} needs as many draft workers as target workers")
            if self.lookahead == "on":
                raise ValueError("lookahead does not apply to pools, which restore evicted KV from the host")
            if self.pipeline_parallel_size > 1:
                raise ValueError("a pool's target cannot be a pipeline; shard it with tensor_parallel_size")
        else:
            self._needs("host_kv_gb", "dma_placement")
        if self.adapter and self.draft_model:
            raise ValueError("adapter cannot be combined with draft_model: each would draft the same positions")

    @property
    def pooled(self) -> bool:
        return self.draft_workers > 0

    @property
    def ranks(self) -> int:
        """Of one copy of the model."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def devices(self) -> int:
        """How many one replica takes from `device`. A co-located draft worker needs none of its own."""
        if not self.pooled:
            return self.ranks
        targets = self.target_workers * self.ranks
        listed_in_full = self.device.count(",") + 1 == self.data_parallel_size * (self.draft_workers + targets)
        return targets if self.pool_policy == "colocated" and not listed_in_full else self.draft_workers + targets

    @property
    def spans_torchrun(self) -> bool:
        """Whether torchrun's processes make one engine. Otherwise each runs its own."""
        return self.data_parallel_size > 1 or (self.ranks > 1 and not self.pooled)

    @property
    def has_children(self) -> bool:
        """Processes, or the copy queue's threads."""
        return self.pooled or self.ranks * self.data_parallel_size > 1 or self.host_kv_gb is not None

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) != self.__dataclass_fields__[name].default

    def _needs(self, needed: str, *names: str) -> None:
        for name in names:
            if self._is_set(name) and not self._is_set(needed):
                raise ValueError(f"{name} needs {needed}")

    @property
    def max_depth(self) -> int:
        """The most drafts that a round can have."""
        if self.draft_model is None:
            return 0
        return _AUTO_DEPTH if self.num_speculative_tokens == "auto" else int(self.num_speculative_tokens)
