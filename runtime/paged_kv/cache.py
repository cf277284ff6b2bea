"""The tensor behind a block pool."""

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class KVLayout:
    """Block-major across layers, so that a block is one contiguous run and adjacent blocks copy as one."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    block_size: int = 16

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.layers, 2, self.kv_heads, self.block_size, self.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.block_bytes // self.block_size


def allocate_cache(layout: KVLayout, num_blocks: int, device: torch.device) -> Tensor:
    """[blocks, layers, 2, kv_heads, block_size, head_dim]. On a CPU, a page costs nothing until written."""
    if device.type != "cpu":
        return torch.empty(num_blocks, *layout.block_shape, dtype=layout.dtype, device=device)
    memory = mmap.mmap(-1, num_blocks * layout.block_bytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=layout.dtype).view(num_blocks, *layout.block_shape)
