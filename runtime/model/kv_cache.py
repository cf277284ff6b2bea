"""Divides a model's layers into cache groups, and gives each layer its view of the cache's memory.

Every block has the same bytes, so that all groups can share one pool. What a block holds depends on its group: the KV
of that group's layers, or a part of a recurrent state.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.interface import CELL_POSITIONS, Cells
from runtime.model.config import ModelConfig
from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.cache import KVLayout, allocate_cache
from runtime.paged_kv.groups import CacheGroup, PrivateGroup, SlidingWindow
from runtime.paged_kv.manager import CacheGroups
from runtime.paged_kv.recurrent import CellLayout, RecurrentState

ADAPTER_LAYER = -1  # the number of a pipeline's adapter among the layers
_MOST_KV_GROUPS = 8  # A shape of KV gets at most this many groups, since each adds a block table to every step.
_TOKEN_IDS_A_BLOCK = 4096


class _KvGroup(NamedTuple):
    window: int
    layout: KVLayout  # of one of its layers
    layers: list[int]


def _attention_groups(config: ModelConfig, block_size: int) -> list[_KvGroup]:
    """The groups of layers with one window and one shape of KV, full attention first.

    Groups are as equal in bytes as the model allows. Layers are dealt out in turn, so that every stage of a pipeline
    has its share of each group.
    """
    alike: dict[tuple[int, KVLayout], list[int]] = defaultdict(list)
    for layer in config.attention_layers:
        window = 0 if config.keeps_all_kv else config.kinds[layer].window
        alike[window, config.kv_layout_of(layer, block_size)].append(layer)
    kinds = sorted((_KvGroup(*key, layers) for key, layers in alike.items()), key=lambda kind: kind.window)
    if len(kinds) <= 1:
        return kinds or [_KvGroup(0, config.kv_layout(block_size, 1), [])]

    def groups_of(size: int) -> list[_KvGroup]:
        """The groups if a block has that many bytes."""
        groups = []
        for kind in kinds:
            count = blocks_for(len(kind.layers), size // kind.layout.block_bytes)
            groups += [kind._replace(layers=kind.layers[turn::count]) for turn in range(count)]
        return groups

    def memory_at_full_length(size: int) -> int:
        return size * sum(group.window or config.context for group in groups_of(size))

    # A block must hold a layer of any kind. Of the sizes that do, the best wastes least on the longest sequence.
    least = max(kind.layout.block_bytes for kind in kinds)
    sizes = {count * kind.layout.block_bytes for kind in kinds for count in range(1, len(kind.layers) + 1)}
    most_groups = max(_MOST_KV_GROUPS * len({kind.layout for kind in kinds}), len(kinds))
    allowed = (size for size in sorted(sizes, reverse=True) if size >= least and len(groups_of(size)) <= most_groups)
    return groups_of(min(allowed, key=memory_at_full_length))


class _Place(NamedTuple):
    group: int
    layer: int  # among the layers that share a block of that group


class CacheLayout:
    """What the blocks of one rank's cache hold. Its `groups` are the same on every rank."""

    def __init__(
        self,
        config: ModelConfig,
        block_size: int,
        layers: Sequence[int] | None = None,
        adapter_like: int | None = None,
        feature_bytes: int = 0,
    ) -> None:
        """A rank may also hold an adapter that is like one of the layers, and a drafter's features for each token."""
        self._config = config
        self._block_size = block_size
        attention = _attention_groups(config, block_size)
        self._usual = usual = config.kv_layout(block_size, layers=1)  # A block is counted in layers of this shape.
        layers_by_group = [usual.layers_for(len(each.layers) * each.layout.token_bytes) for each in attention]
        self._group_size = max(1, *layers_by_group)
        self.cells = self._cell_layout()
        self.kv_layouts: dict[int, KVLayout] = {}  # one layer's, by group
        self.groups, group_of = self._make_groups(attention)

        layers = range(config.layers) if layers is None else layers
        self._kv_from = {layer: source for layer in layers if (source := config.kinds[layer].kv_from) is not None}
        own = {layer: group_of[layer] for layer in layers if layer in group_of}
        if adapter_like is not None:
            own[ADAPTER_LAYER] = group_of[adapter_like]
        filled = Counter[int]()  # by group: the layers that this rank keeps in one of its blocks
        self._places: dict[int, _Place] = {}
        for layer, group in own.items():
            self._places[layer] = _Place(group, filled[group])
            filled[group] += 1
        for group, layout in self.kv_layouts.items():  # From here on, `filled` counts layers of the usual shape.
            filled[group] = usual.layers_for(filled[group] * layout.token_bytes)
        # Features are laid out as layers of KV are, so that a copy of part of a block takes them along.
        self.features = slice(filled[0], filled[0] + usual.layers_for(feature_bytes))
        filled[0] = self.features.stop
        if self.cells:  # A state has as many blocks on every stage, so each stage's blocks must hold its share.
            state_group = len(self.groups) - 1
            filled[state_group] = blocks_for(filled[state_group] * self._group_size, config.recurrent_layers)
        self.block = config.kv_layout(block_size, max(1, *filled.values()))

    def _cell_layout(self) -> CellLayout | None:
        config = self._config
        if not (config.delta and config.recurrent_layers):
            return None
        heads = config.recurrent_layers * config.delta.value_heads
        block_bytes = config.kv_layout(self._block_size, self._group_size).block_bytes
        state_bytes = heads * config.delta.head_state * torch.float32.itemsize
        log_bytes = CELL_POSITIONS * heads * config.delta.record * config.dtype.itemsize
        return CellLayout(CELL_POSITIONS, blocks_for(state_bytes, block_bytes), blocks_for(log_bytes, block_bytes))

    def _make_groups(self, attention: list[_KvGroup]) -> tuple[CacheGroups, dict[int, int]]:
        """The groups, and the index of each layer's."""
        size = self._block_size
        all_have_windows = all(each.window for each in attention)
        groups: list[CacheGroup] = [PrivateGroup(_TOKEN_IDS_A_BLOCK)] if all_have_windows else []
        group_of: dict[int, int] = {}
        for window, layout, layers in attention:
            index = len(groups)
            groups.append(SlidingWindow(size, index, window) if window else CacheGroup(size, index))
            # A copy of part of a block finds its tokens by the usual width of a head.
            groups[index].copies_whole_blocks = layout.head_dim != self._usual.head_dim
            self.kv_layouts[index] = layout
            group_of |= dict.fromkeys(layers, index)
        if self.cells:
            group_of |= {layer: len(groups) for layer, kind in enumerate(self._config.kinds) if kind.recurrent}
            groups.append(RecurrentState(size, len(groups), self.cells))
        return CacheGroups(*groups), group_of

    def place_of(self, layer: int) -> _Place | None:
        """Where the KV or the state that a layer reads lies, if it reads any."""
        return self._places.get(self._kv_from.get(layer, layer))

    @property
    def token_bytes(self) -> int:
        """The memory of a token whose KV is kept in every layer."""
        return self.groups.kv_groups * self.block.token_bytes

    @property
    def token_id_bytes(self) -> int:
        """The memory that the sampler adds to `token_bytes`, since it has room for token ids beside every block."""
        return self.groups.kv_groups * self.groups[0].block_size * torch.int32.itemsize // self._block_size

    def request_bytes(self, tokens: int) -> int:
        """The memory that a request of that length holds while it decodes."""
        saved_state = self.cells.state_blocks if self.cells else 0
        return (self.groups.device_blocks(tokens) - saved_state) * self.block.block_bytes


class LayerCache(NamedTuple):
    """One layer's view of the cache."""

    group: int  # the cache group whose `Batch` says where each token lies
    memory: Tensor | Cells | None  # the layer's `kv`, or a recurrent layer's cells


class KVCache:
    """One rank's cache. `blocks` is [blocks, layers, 2, kv_heads, block_size, head_width]."""

    def __init__(self, layout: CacheLayout, blocks: Tensor) -> None:
        self.layout = layout
        self.blocks = blocks

    @classmethod
    def allocate(cls, layout: CacheLayout, kv_tokens: int, device: torch.device) -> "KVCache":
        return cls(layout, allocate_cache(layout.block, layout.groups.num_blocks(kv_tokens), device))

    def of_layer(self, layer: int) -> LayerCache:
        if not (place := self.layout.place_of(layer)):
            return LayerCache(0, None)
        group, index = place
        if layout := self.layout.kv_layouts.get(group):
            shape = layout.block_shape[1:]
            size = math.prod(shape)
            own_part = self.blocks.flatten(1).narrow(1, index * size, size)
            return LayerCache(group, own_part.unflatten(1, shape))
        cells = self.layout.cells
        assert cells is not None
        as_bytes = self.blocks.flatten(1).view(torch.uint8)
        return LayerCache(group, Cells(as_bytes, cells.state_blocks, cells.log_blocks, index))
