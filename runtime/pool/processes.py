"""The pool's worker processes: starting them, hearing from them, and telling when one has died or hung."""

import time
from collections import deque
from typing import Any

from runtime.errors import EngineError
from runtime.workers.channel import worker_timeout
from runtime.workers.launcher import START_SECONDS, Worker
from runtime.workers.rings import Mailbox

_MOST_FAILURES, _WITHIN_SECONDS = 4, 600


class WorkerProcess:
    """One place in a pool. Each process that fills it gets a new mailbox, so a dead one's results can never arrive."""

    def __init__(self, name: str, settings: dict[str, Any], host_fd: int, env: dict[str, str]) -> None:
        self.name, self.settings, self._host_fd, self._env = f"worker {name}", settings, host_fd, env
        self.patience = worker_timeout()
        self._failures: deque[float] = deque(maxlen=_MOST_FAILURES)
        self._start()

    def _start(self) -> None:
        self.mailbox = Mailbox()
        settings, fds = {**self.settings, "mailbox": self.mailbox.address}, [self._host_fd, *self.mailbox.fds]
        self.child = Worker(self.name, "runtime.pool.worker:serve", settings, fds, self._env)
        self._status, self._heard = 0, time.monotonic()

    def replace(self, cause: str) -> None:
        self.child.close()
        self._failures.append(time.monotonic())
        if len(self._failures) == _MOST_FAILURES and self._failures[-1] - self._failures[0] < _WITHIN_SECONDS:
            raise EngineError(f"{cause}; it has failed {_MOST_FAILURES} times in {_WITHIN_SECONDS // 60} minutes")
        self._start()

    def heard(self) -> None:
        self._heard = time.monotonic()

    def newly_started(self) -> tuple[int, float] | None:
        """The batch that it has begun since the last call, and when, from its status row."""
        status, (batch_id, started, *_) = self.mailbox.status()
        if status <= self._status:
            return None
        self._status = status
        self.heard()
        return batch_id, started / 1e9

    def check_progress(self, expected_seconds: float | None) -> None:
        """`expected_seconds` is for the work that it owes; None while it starts."""
        limit = START_SECONDS if expected_seconds is None else self.patience + 20 * expected_seconds
        if time.monotonic() - self._heard > limit:
            raise EngineError(f"{self.name} made no progress for {limit:.0f} s")
