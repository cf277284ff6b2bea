"""A timeline of compute and copies, in the JSON trace format that Perfetto opens."""

import json
from typing import TextIO


class Trace:
    """A trace is written as it happens, so memory stays flat. With no file it records nothing."""

    def __init__(self, file: TextIO | None = None) -> None:
        self.title: str | None = None  # the name of the whole timeline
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
        self._write(track, ph="X", name=name, ts=start * 1e6, dur=seconds * 1e6, args=details)

    def _write(self, track: str, **event: object) -> None:
        assert self._file is not None
        self._file.write(f"{self._separator}\n{json.dumps({'pid': 1, 'tid': self._tracks[track], **event})}")
        self._separator = ","

    def finish(self) -> None:
        if self._file is not None:
            self._file.write("\n]\n" if self._tracks else "[]\n")
            self._file = None
