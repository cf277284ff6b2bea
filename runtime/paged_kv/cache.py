"""The shape of a block of KV, and the tensor that holds all of a cache's blocks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.kernels.pages import huge_pages
from runtime.kernels.quantised import int8_head_width


@dataclass(frozen=True)
class KVLayout:
    """The shape of a block. It holds all its layers, so it is one contiguous run, and adjacent blocks copy as one."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    block_size: int = 16
    scaled: bool = False  # In 8-bit KV, each head's codes are followed by their scales, so any copy takes both.

    @property
    def head_width(self) -> int:
        """The elements of one token's head."""
        return int8_head_width(self.head_dim) if self.scaled else self.head_dim

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.layers, 2, self.kv_heads, self.block_size, self.head_width

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    @property
    def token_bytes(self) -> int:
        return self.block_bytes // self.block_size

    def layers_for(self, token_bytes: int) -> int:
        """How many layers of KV take up at least `token_bytes` for each token."""
        bytes_in_a_layer = self.token_bytes // self.layers
        return math.ceil(token_bytes / bytes_in_a_layer)


def allocate_cache(layout: KVLayout, num_blocks: int, device: torch.device) -> Tensor:
    """A tensor of [blocks, layers, 2, kv_heads, block_size, head_width]. A CPU's pages cost nothing until written."""
    if device.type != "cpu":
        return torch.empty(num_blocks, *layout.block_shape, dtype=layout.dtype, device=device)
    return huge_pages(num_blocks * layout.block_bytes).view(layout.dtype).view(num_blocks, *layout.block_shape)
