"""The executor for one device: its only rank lives in the caller's process, so no message is ever encoded."""

from collections import deque

import torch

from runtime.executor.commands import Command, Event, Move
from runtime.executor.rank import Pending, Rank
from runtime.executor.spec import ExecutorSpec, Post


class InProcessExecutor:
    stages = 1

    def __init__(self, spec: ExecutorSpec, device: str) -> None:
        self.rank = Rank(spec, Post(device), torch.device(device))
        self.loaded = self.rank.describe()
        self.asynchronous = self.rank.device.type != "cpu"
        self._pending: deque[Pending] = deque()

    def submit(self, command: Command, stage: int = 0) -> None:
        assert not isinstance(command, Move), "here, moves go with a run"
        self._pending.append(self.rank.launch(command))

    def collect(self, wait: bool = True) -> list[Event]:
        return [self._pending.popleft()()] if wait else []

    def close(self) -> None:
        self._pending.clear()
        self.rank.close()
