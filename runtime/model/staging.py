"""Carries a step's integers to the device in one copy, and its results back in one, without waiting."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.model import _staging  # type: ignore[attr-defined]
from runtime.model.chunk import Chunk


def on_host(values: "array[int] | array[float]", device: torch.device) -> Tensor:
    """The values as a host tensor, pinned if `device` is a GPU. torch keeps it from reuse until its copy has run."""
    tensor = torch.frombuffer(values, dtype={"i": torch.int32, "q": torch.int64, "f": torch.float32}[values.typecode])
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: "array[int] | array[float]", device: torch.device) -> Tensor:
    return on_host(values, device).to(device, non_blocking=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def resolve(tokens: Tensor, last_samples: Tensor | None) -> Tensor:
    """Replaces each negative token with the sample that it indexes. NO_TOKEN becomes 0, whose results go unused."""
    if last_samples is None:
        return tokens
    return torch.where(tokens < 0, last_samples[tokens.clamp(max=0)].clamp(min=0), tokens)


class Download:
    """A copy of a tensor to the host, which starts at once and blocks only in `wait`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._done = None
        if tensor.is_cuda:
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._tensor = pinned.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor


def _section_sizes(tokens: int, requests: int, groups: int) -> list[int]:
    """The sizes of the token ids, positions, query starts and KV lengths, then each group's slots and table starts.

    Each section starts on 16 bytes, or Triton would compile a kernel again for the other alignment.
    """
    sizes = tokens, tokens, requests + 1, requests, *(tokens, requests) * groups
    return [-(-size // 4) * 4 for size in sizes]


def pack_batch(chunks: Sequence[Chunk], block_sizes: Sequence[int], tokens: int, requests: int) -> "array[int]":
    """Packs the chunks' metadata, padded to `tokens` and `requests`, and then their block tables.

    `block_sizes` has the positions in a block of each cache group, or 0 for a group that holds a state.
    """
    return array("i", _staging.pack(chunks, block_sizes, _section_sizes(tokens, requests, len(block_sizes))))


def view_batch(
    packed: Tensor, groups: int, tokens: int, requests: int, max_query_len: int, all_from_start: bool = False
) -> tuple[Tensor, list[Batch]]:
    """Returns the token ids and each cache group's batch, as views of what `pack_batch` wrote."""
    sizes = _section_sizes(tokens, requests, groups)
    ids, positions, query_starts, kv_lens, *by_group, tables = packed.split([*sizes, len(packed) - sum(sizes)])
    batches = []
    for group in range(groups):
        slots, table_starts = by_group[2 * group : 2 * group + 2]
        by_token = positions[:tokens], slots[:tokens]
        by_request = query_starts[: requests + 1], kv_lens[:requests], table_starts[:requests]
        batches.append(Batch(*by_token, *by_request, tables, max_query_len, all_from_start, group))
    return ids[:tokens], batches


def packed_size(tokens: int, requests: int, table_widths: Sequence[int]) -> int:
    """The most integers that `pack_batch` writes, if each group's tables are at most that wide."""
    return sum(_section_sizes(tokens, requests, len(table_widths))) + requests * sum(table_widths)
