"""A timeline of compute and copies, in the JSON trace format that Perfetto opens."""

import json
from collections.abc import Iterable
from typing import TextIO

from runtime.executor.commands import Span

_BESIDE_COMPUTE = {"send": " sends", "copy": " copies", "H2D": " H2D", "D2H": " D2H"}


def rank_track(executor: str, shards: int, shard: int = 0) -> str:
    """The name of a rank's track. `executor` names its stage, or its worker in a pool."""
    return f"{executor} shard {shard}" if shards > 1 else executor


class Trace:
    """A trace is written as it happens, so memory stays flat. With no file it records nothing."""

    def __init__(self, file: TextIO | None = None) -> None:
        self.title: str | None = None  # the name of the whole timeline
        self.slowdown = 1.0  # Emulated cards run this many times as slowly, so all times are divided by it.
        self.recording = file is not None
        self._file = file
        self._tracks: dict[str, int] = {}
        self._separator = "["

    def span(self, track: str, name: str, start: float, seconds: float, **details: int) -> None:
        """Records one span of work. `start` is on the monotonic clock, which all processes of a machine share."""
        if self._file is None:
            return
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks) + 1
            if self.title and len(self._tracks) == 1:
                self._write(track, ph="M", name="process_name", args={"name": self.title})
            self._write(track, ph="M", name="thread_name", args={"name": track})
        microseconds = 1e6 / self.slowdown
        self._write(track, ph="X", name=name, ts=start * microseconds, dur=seconds * microseconds, args=details)

    def spans_of_shards(self, executor: str, shards: int, spans: Iterable[Span]) -> None:
        """Records each span on its own rank's track. Copies and sends run beside compute, so have further tracks."""
        for name, start, seconds, shard in spans:
            self.span(rank_track(executor, shards, shard) + _BESIDE_COMPUTE.get(name, ""), name, start, seconds)

    def _write(self, track: str, **event: object) -> None:
        assert self._file is not None
        self._file.write(f"{self._separator}\n{json.dumps({'pid': 1, 'tid': self._tracks[track], **event})}")
        self._separator = ","

    def finish(self) -> None:
        if self._file is not None:
            self._file.write("\n]\n" if self._tracks else "[]\n")
            self._file = None
