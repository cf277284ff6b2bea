"""All the groups of options as one set of flat keywords, and the rules for combining them."""

import difflib
import os
from dataclasses import dataclass, fields
from typing import Any

from runtime.checks import check_fields
from runtime.engine.config.groups import (
    SCRIPTED,
    CacheOptions,
    DeviceOptions,
    ModelOptions,
    PoolOptions,
    SchedulerOptions,
    SpeculationOptions,
)
from runtime.engine.config.vllm_options import own_keywords
from runtime.speculation.proposers import HOST_PROPOSERS


@dataclass(frozen=True)
class EngineOptions(PoolOptions, SpeculationOptions, SchedulerOptions, CacheOptions, DeviceOptions, ModelOptions):
    @classmethod
    def from_keywords(cls, **keywords: Any) -> "EngineOptions":
        """Takes Outrider's keywords and vLLM's. None stands for an option's default."""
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
        check_fields(self)
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise ValueError(f"kv_cache_tokens must be at least one block of {self.block_size}")
        self._check_combination()
        self._check_emulation()

    def _check_emulation(self) -> None:
        if not self.emulated:
            for name in ("scripted_acceptance", "scripted_drafts", "emulated_slowdown"):
                if self._is_set(name):
                    raise ValueError(f"{name} needs an emulated device, such as emulated:h100")
        elif not all(self._are_emulated()):
            raise ValueError("emulated devices cannot be mixed with real ones")
        elif self.load_format != "dummy":
            raise ValueError("an emulated card has no weights, so it needs load_format dummy")
        elif self.adapter not in (None, SCRIPTED):
            raise ValueError(f"an emulated card has no weights, so its adapter must be {SCRIPTED}")

    def _check_combination(self) -> None:
        self._needs("draft_model", "num_speculative_tokens", "draft_workers", "draft_quantization")
        if self.draft_vocab_size and not (self.adapter or self.draft_model):
            raise ValueError("draft_vocab_size needs draft_model or adapter")
        if self.draft_model in HOST_PROPOSERS and (self.draft_vocab_size or self._is_set("draft_quantization")):
            raise ValueError("draft_quantization and draft_vocab_size need a model to draft with, not a lookup")
        self._needs("draft_workers", "target_workers", "pool_policy", "pool_residency", "draft_max_num_seqs")
        self._needs("draft_workers", "service_interval_ms", "batch_slack_ms", "draft_ahead")
        self._needs("target_workers", "draft_workers")
        if self.adapter and os.path.exists(os.path.join(os.path.expanduser(self.adapter), "adapter_config.json")):
            raise ValueError(f"{self.adapter} is a PEFT adapter; give it as lora (--lora), not as adapter")
        self._needs("pipeline_parallel_size", "adapter")
        self._needs("adapter", "drop_ratio")
        if self.pooled:
            self._check_pool()
        else:
            self._needs("host_kv_gb", "dma_placement")
        if self.adapter and self.draft_model:
            raise ValueError("adapter cannot be combined with draft_model: each would draft the same positions")

    def _check_pool(self) -> None:
        if self.draft_model in HOST_PROPOSERS or self.num_speculative_tokens == 0:
            raise ValueError("draft workers need a draft model and at least one speculative token")
        if self.pool_policy in ("paired", "colocated") and self.draft_workers != self.target_workers:
            raise ValueError(f"pool_policy {self.pool_policy} needs as many draft workers as target workers")
        if self.draft_ahead == "on" and self.pool_policy != "pooled":
            raise ValueError(f"draft_ahead chooses each request's workers, so pool_policy cannot be {self.pool_policy}")
        if self.lookahead == "on":
            raise ValueError("lookahead does not apply to pools, which restore evicted KV from the host")
        if self.pipeline_parallel_size > 1:
            raise ValueError("a pool's target cannot be a pipeline; shard it with tensor_parallel_size")

    @property
    def devices(self) -> int:
        """How many entries of `device` one replica takes. A co-located draft worker needs none of its own."""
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
        """Whether the engine has child processes, or the threads of a copy queue."""
        return self.pooled or self.ranks * self.data_parallel_size > 1 or self.host_kv_gb is not None

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) != self.__dataclass_fields__[name].default

    def _needs(self, needed: str, *names: str) -> None:
        """Refuses any of the options in `names` that is set while the option `needed` is not."""
        for name in names:
            if self._is_set(name) and not self._is_set(needed):
                raise ValueError(f"{name} needs {needed}")
