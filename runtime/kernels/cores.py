"""How many threads the CPU kernels use: as many as there are cores that no other process or engine is using.

OpenMP's threads spin while they wait for each other, so one that is off its core stalls the rest. Results do not
depend on the number of threads, so it can change at any step.
"""

import functools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import psutil
import torch

from runtime import cgroups
from runtime.kernels import _cpu  # type: ignore[attr-defined]  # after torch, to share its OpenMP threads

logger = logging.getLogger(__name__)
LOAD_AVERAGE = Path("/proc/loadavg")
_WINDOW_SECONDS = 0.2  # The system counts a core's time in hundredths of a second.
_STALE_SECONDS = 1


def thread_limit() -> int:
    """The most threads to compute on: torch's setting, within the cgroup's CPU quota."""
    return max(1, int(min(torch.get_num_threads(), cgroups.cpu_quota())))


def _running_elsewhere() -> int:
    """The threads, besides this one, that want a core at this instant."""
    running, _ = LOAD_AVERAGE.read_text().split()[3].split("/")
    return max(0, int(running) - 1)


class FreeCores:
    _computing: ClassVar[set["FreeCores"]] = set()  # the engines of this process that are in a step

    def __init__(self) -> None:
        self._quota = cgroups.cpu_quota()
        self._free = min(self._quota, len(os.sched_getaffinity(0)))
        self._said = False
        self._look()

    def _look(self) -> None:
        """Notes the seconds that other processes have had on this one's cores, without niced ones, which give way."""
        self._cores, self._looked = os.sched_getaffinity(0), time.monotonic()
        times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        self._used_by_others = sum(each.user + each.system for each in times) - time.process_time()

    def threads(self, wanted: int) -> int:
        if (elapsed := time.monotonic() - self._looked) > _WINDOW_SECONDS:
            before = self._used_by_others
            self._look()
            busy = (self._used_by_others - before) / elapsed
            # Whoever used the cores may have ended since, and the step to come may be a long prefill.
            if elapsed > _STALE_SECONDS:
                busy = min(busy, _running_elsewhere())
            self._free = min(self._quota, round(len(self._cores) - busy))
        threads = max(1, int(min(wanted, self._free / (1 + len(self._computing)))))
        if threads < wanted and not self._said:
            self._said = True
            logger.info(
                "computing on %d of %d threads while the other cores are busy or beyond the quota", threads, wanted
            )
        return threads

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Sets the threads of our kernels and torch's for one step, and then restores the caller's setting."""
        wanted = torch.get_num_threads()
        _cpu.set_threads(self.threads(wanted))
        self._computing.add(self)
        try:
            yield
        finally:
            self._computing.discard(self)
            _cpu.set_threads(wanted)


@functools.cache
def keep_forks_working() -> None:
    """Makes a forked child compute on one thread: it lacks OpenMP's others, and would wait for them for ever."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
