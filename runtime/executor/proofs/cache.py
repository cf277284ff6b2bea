"""Keeps findings in the user's cache folder. An unusable folder or a damaged file only costs a new proof."""

import ctypes
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from runtime.errors import warn_once
from runtime.executor.processes.records import encode
from runtime.executor.proofs.findings import Finding
from runtime.executor.spec import ExecutorSpec, PoolTarget, RankPlacement
from runtime.model.config import ModelConfig
from runtime.model.loading.files import Files
from runtime.stored import Format

FORMAT = Format("outrider-proofs", 1)
_PROVEN_PACKAGES = "kernels", "paged_kv", "model", "executor"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _driver_version() -> str:
    """The driver's own version. CUDA's calls give only that of its interface."""
    text = ctypes.create_string_buffer(b"unknown", 80)
    with suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        nvml.nvmlInit_v2()
        nvml.nvmlSystemGetDriverVersion(text, len(text))
    return text.value.decode()


def machine_of(device: torch.device, back_end: str) -> dict[str, str]:
    """All that a finding depends on, besides the model."""
    package = Path(__file__).parents[2]
    sources = sorted(path for name in _PROVEN_PACKAGES for path in (package / name).rglob("*.py"))
    sources += package.glob("paged_kv/*.so")  # the copy queue, with its CUDA kernel
    facts = {"kernels": back_end, "source": _digest(b"".join(map(Path.read_bytes, sources)))[:12]}
    facts["torch"] = str(torch.__version__)
    if back_end.startswith("triton"):
        facts["Triton"] = version("triton")
    if device.type == "cuda":
        facts |= {"card": torch.cuda.get_device_name(device), "driver": _driver_version()}
    return facts


def _shape_of(config: ModelConfig) -> ModelConfig:
    """The config without what no kernel sees. A quantised checkpoint's formats depend on its own tensors and LoRA."""
    config = replace(config, name="", lora=None, files=Files(), updates_fd=None, eos_token_ids=[])
    config = replace(config, sampling_defaults={}, tokenizer_folder=None, chat_template=None)
    return config if config.scheme else replace(config, folder="", lora_folder=None)


def workload_of(spec: ExecutorSpec, placement: RankPlacement) -> tuple[object, ...]:
    """All that decides which cases a rank meets. Shards are alike, unless they cut stored groups in other places."""
    stage, shard = divmod(placement.rank, spec.shards)
    draft = spec.draft if placement.rank == 0 else None
    spec = replace(
        spec,
        model=_shape_of(spec.model),
        draft=draft and _shape_of(draft),
        head=spec.head and _shape_of(spec.head),
        drafts_for=spec.drafts_for and PoolTarget(_shape_of(spec.target), 1, 0),
        limits=replace(spec.limits, kv_cache_tokens=None, gpu_memory_utilization=0, sharing_replicas=1),
        load_format=spec.load_format if spec.model.scheme else "",
        adapter=spec.adapter and spec.adapter._replace(weights_file=""),
        host_tokens=min(spec.host_tokens, 1),
        kv_tokens=None,
    )
    if spec.model.scheme:
        return spec, stage, shard
    return spec, stage, bool(spec.head) and shard == 0  # Only a stage's first shard makes a head's features.


class CachedFindings:
    """The file that keeps one proof's findings. Its name is a digest of `key`, which is all that they depend on."""

    def __init__(self, *key: object) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.path = Path(home, "outrider", "proofs", f"{_digest(encode(key))}.json")

    def read(self) -> list[Finding] | None:
        with suppress(ValueError, KeyError):
            stored = FORMAT.read(self.path)
            if stored["checksum"] == _digest(json.dumps(stored["findings"]).encode()):
                return [Finding(*fields) for fields in stored["findings"]]
        return None

    def write(self, findings: Sequence[Finding]) -> None:
        stored = FORMAT.stamp({"checksum": _digest(json.dumps(findings).encode()), "findings": findings})
        try:  # A reader that finds half a file waits for the lock, and then reads it again.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(stored))
        except OSError as error:
            warn_once(f"the proofs cannot be kept, so each start will prove again; set XDG_CACHE_HOME ({error})")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits until no other process holds this key."""
        with ExitStack() as held:
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(self.path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
            yield
