"""Moves KV between caches through host memory. `docs/migration.md` describes this public interface."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from runtime.executor.commands import CopyKV
from runtime.executor.copier import WINDOW_BYTES, Copier
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.extents import Extent
from runtime.paged_kv.groups import GroupTable
from runtime.paged_kv.host_store import HostStore

__all__ = ["Copy", "Extent", "HostStore", "KVLayout", "MigratingCache"]


@dataclass(eq=False)
class Copy:
    """A copy in flight. Until it is done, its cache blocks must not be written, nor read if it is a restore."""

    bytes: int
    length: int  # the positions that the destination will then have
    started: float | None = None  # on the monotonic clock, once the copy is done
    seconds: float | None = None
    _cache: "MigratingCache | None" = field(default=None, repr=False)

    def done(self) -> bool:
        if self._cache:
            self._cache._retire(timeout=0)
        return self._cache is None

    def wait(self) -> Self:
        while cache := self._cache:
            cache._retire(timeout=None)
        return self


class MigratingCache:
    """A `Copier` that keeps its extents' accounts. Use the caches of one store from one thread at a time."""

    def __init__(
        self,
        store: HostStore,
        num_blocks: int,
        device: str | torch.device = "cpu",
        placement: str | None = None,
        h2d_window_bytes: int | None = WINDOW_BYTES,
        d2h_window_bytes: int | None = WINDOW_BYTES,
    ) -> None:
        """A window bounds the bytes that are with the device at a time; None submits a whole copy at once."""
        if num_blocks < 1:
            raise ValueError(f"num_blocks must be at least 1, not {num_blocks}")
        self.store = store
        self.h2d_window_bytes = h2d_window_bytes
        self.d2h_window_bytes = d2h_window_bytes
        self._copier: Copier | None = Copier(store, num_blocks, torch.device(device), placement)
        self.tensor: Tensor = self._copier.cache  # [blocks, layers, 2, kv_heads, block_size, head_width]
        self.placement = self._copier.placement
        self._tickets = itertools.count()
        # Each ticket has its copy, its extent, and for a write-back the extent's version when the copy began.
        self._pending: dict[int, tuple[Copy, Extent, int | None]] = {}

    def write_back(self, extent: Extent, blocks: Sequence[int], length: int) -> Copy:
        """Copies to the host what it lacks of the first `length` positions, which lie in `blocks`."""
        self._settle(extent)
        return self._start(True, extent, blocks, extent.valid, length)

    def restore(self, extent: Extent, blocks: Sequence[int], have: int = 0) -> Copy:
        """Copies into `blocks` what the host has beyond the `have` positions that they already hold."""
        self._settle(extent)
        return self._start(False, extent, blocks, have, extent.valid)

    def _settle(self, extent: Extent) -> None:
        """Waits for the extent's copy, if it has one, so that the next starts from what that one leaves."""
        if extent.released:
            raise ValueError("the extent has been released")
        if wait_for_copy := self.store.in_flight.get(extent):
            wait_for_copy()

    def _start(self, to_host: bool, extent: Extent, blocks: Sequence[int], start: int, end: int) -> Copy:
        if self._copier is None:
            raise ValueError("the cache is closed")
        layout = self.store.layout
        ticket = next(self._tickets)
        cache_room = len(blocks) * layout.block_size
        if start < 0 or end > min(extent.covered, cache_room):
            room = f"its extent holds {extent.covered} and its blocks {cache_room}"
            raise ValueError(f"cannot copy positions {start} to {end} of a request: {room}")
        segments = self.store.groups[0].segments(GroupTable(list(blocks)), extent.groups[0], start, end)
        window_bytes = self.d2h_window_bytes if to_host else self.h2d_window_bytes
        self._copier.submit(CopyKV(ticket, to_host, segments), window_bytes or 0)
        copy = Copy(max(0, end - start) * layout.token_bytes, max(start, end), _cache=self)
        extent.copies += 1
        self.store.in_flight[extent] = copy.wait
        self._pending[ticket] = copy, extent, extent.version if to_host else None
        return copy

    def _retire(self, timeout: float | None) -> None:
        assert self._copier is not None
        for copied in self._copier.finished(timeout):
            copy, extent, version = self._pending.pop(copied.ticket)
            copy.started = copied.started
            copy.seconds = copied.seconds
            if version == extent.version:
                extent.valid = copy.length
            self._forget(copy, extent)

    def _forget(self, copy: Copy, extent: Extent) -> None:
        copy._cache = None
        del self.store.in_flight[extent]
        self.store.copy_retired(extent)

    def close(self) -> None:
        """Stops the copy queue. An unfinished copy is dropped, and does not add to what its extent has."""
        copier, self._copier = self._copier, None
        if copier:
            copier.close()
        for copy, extent, _ in self._pending.values():
            self._forget(copy, extent)
        self._pending.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
