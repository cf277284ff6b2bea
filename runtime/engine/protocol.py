"""What `api/` needs of an engine, whether it is one device, a pipeline or a pool."""

from collections import abc
from dataclasses import dataclass
from typing import Protocol

from runtime.engine.scheduling.waiting import WaitingQueue
from runtime.sequences.sequence import Sequence

LONGEST_WAIT = 0.02  # A step that waits for workers returns after these seconds, so its caller can add and abort.


@dataclass
class EngineStats:
    preemptions: int = 0
    recomputed_tokens: int = 0
    host_cached_tokens: int = 0  # prompt tokens that were restored from the host's prefix cache
    ticks: int = 0  # a pipeline's beats, or a sharded stage's steps, while any sequence was decoding
    h2d_bytes: int = 0
    d2h_bytes: int = 0
    migrations: int = 0
    worker_restarts: int = 0
    ahead_hits: int = 0  # rounds whose drafts were made ahead, for the very verdict that came
    ahead_misses: int = 0  # rounds whose verdict had not been guessed
    ahead_late: int = 0  # the hits whose drafts reached the driver after that verdict
    busy_s: float = 0.0  # the seconds that a device has computed for, on average; in a pool, over the targets
    host_delay_s: float = 0.0  # the seconds that such a device has waited for the host alone


class Engine(Protocol):
    stats: EngineStats
    waiting: WaitingQueue  # Any thread may read the queue's length.
    capacity: int  # the most positions of KV that one sequence can have
    kv_tokens: int  # the size of the target's caches, and so the most that their prefix caches can hold
    concurrency: int  # how many sequences keep the engine busy
    description: str  # the effective settings, in a line

    @property
    def kv_usage(self) -> float:
        """The share of the target's KV that sequences hold, on average over the workers. Any thread may read it."""

    def add(self, sequence: Sequence) -> None: ...

    def step(self) -> list[Sequence]:
        """Makes some progress, and returns the sequences that gained tokens or failed. Finished ones are removed."""

    def remove(self, sequence: Sequence) -> None:
        """Drops a sequence that was ended from outside, by an abort or a stop string."""

    def renew(self, changed: abc.Sequence[str]) -> None:
        """Empties the prefix cache, and has every worker take any `changed` tensors. The engine must be idle."""

    def close(self) -> None: ...
