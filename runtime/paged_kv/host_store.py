"""A model's KV in host memory, through which requests move between caches."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.extents import Extent, Extents
from runtime.paged_kv.groups import CacheGroup
from runtime.paged_kv.manager import CacheGroups
from runtime.paged_kv.shared import SharedMemory


class HostStore(Extents):
    """One shared arena of blocks laid out as a cache's are, so that long runs copy as they lie."""

    def __init__(self, layout: KVLayout, tokens: int, fd: int | None = None) -> None:
        if tokens < layout.block_size:
            raise ValueError(
                f"a host store needs room for at least one block of {layout.block_size} tokens, not {tokens}"
            )
        super().__init__(tokens // layout.block_size, CacheGroups(CacheGroup(layout.block_size)))
        self.layout = layout
        self.in_flight: dict[Extent, Callable[[], object]] = {}  # Each function waits for its extent's copy.
        self.memory = SharedMemory(self.num_blocks * layout.block_bytes, fd)

    @property
    def blocks(self) -> Tensor:
        """The store as a cache's tensor, which keeps the memory mapped."""
        return torch.frombuffer(self.memory.buffer, dtype=self.layout.dtype).view(-1, *self.layout.block_shape)
