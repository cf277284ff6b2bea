"""The executor for one device: its only rank lives in the caller's process, so no message is ever encoded."""

from collections import deque

from runtime.executor.commands import Command, CopyKV, Draft, Drafted, Event, LoadInPlace, Settle
from runtime.executor.rank import Pending, Rank
from runtime.executor.spec import ExecutorSpec, RankPlacement


class InProcessExecutor:
    stages = 1

    def __init__(self, spec: ExecutorSpec, device: str) -> None:
        self.rank = Rank(spec, RankPlacement(device))
        self.loaded = self.rank.describe()
        self.asynchronous = self.rank.device.asynchronous
        self._pending: deque[Pending] = deque()

    def submit(self, command: Command) -> None:
        assert not isinstance(command, Settle | CopyKV), "only pipelines and pools send these"
        if answer := self.rank.launch(command):
            self._pending.append(answer)

    def collect(self, wait: bool = True) -> list[Event]:
        return [self._pending.popleft()()] if wait else []

    def draft(self, command: Draft) -> Drafted:
        answer = self.rank.launch(command)
        drafted = answer and answer()
        assert isinstance(drafted, Drafted)
        return drafted

    def load_in_place(self, command: LoadInPlace) -> None:
        self.rank.launch(command)

    def close(self) -> None:
        self._pending.clear()
        self.rank.close()
