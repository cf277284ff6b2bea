"""The executor for one device: its only rank lives in the caller's process, so no message is ever encoded."""

from collections import deque

from runtime.executor.commands import Command, Draft, Drafted, Event, LoadInPlace, MasksFor, ProfileRun, Round, Run
from runtime.executor.opening import open_rank
from runtime.executor.rank import Pending
from runtime.executor.spec import ExecutorSpec, RankPlacement


class InProcessExecutor:
    stages = 1

    def __init__(self, spec: ExecutorSpec, device: str) -> None:
        self.rank = open_rank(spec, RankPlacement(device))
        self.loaded = self.rank.describe()
        self.asynchronous = self.rank.asynchronous
        self._pending: deque[Pending] = deque()

    def submit(self, command: Command) -> None:
        if isinstance(command, MasksFor):
            self.rank.take_masks(command)
        elif isinstance(command, Round):
            self._pending.append(self.rank.round(command))
        else:
            assert isinstance(command, Run | ProfileRun)
            self.rank.launch(command, self._pending.append)

    def collect(self, wait: bool = True) -> list[Event]:
        return [self._pending.popleft()()] if wait else []

    def draft(self, command: Draft) -> Drafted:
        return self.rank.draft(command)()

    def load_in_place(self, command: LoadInPlace) -> None:
        self.rank.load_in_place(command)

    def close(self) -> None:
        self._pending.clear()
        self.rank.close()
