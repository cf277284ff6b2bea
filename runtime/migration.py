"""Moves KV between caches through host memory. `docs/migration.md` describes this public interface."""

from runtime.executor.migrating_cache import Copy, MigratingCache
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.extents import Extent
from runtime.paged_kv.host_store import HostStore

__all__ = ["Copy", "Extent", "HostStore", "KVLayout", "MigratingCache"]
