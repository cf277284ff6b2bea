"""Finds stop strings in text as it arrives. A character's cost does not grow with the text."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple


class FoundStop(NamedTuple):
    string: str
    beyond: int  # How many characters came after the stop string.


class StopFinder:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self.begun = ""  # The text's longest ending that could grow into a stop string.

    def add(self, new: str, may_stop: bool) -> FoundStop | None:
        """Takes more text. If `may_stop`, returns the earliest stop string among those that end in `new`."""
        text = self.begun + new
        old = len(self.begun)
        first = next((start for start in range(len(text)) if self._could_grow(text[start:])), len(text))
        self.begun = text[first:]
        new_ends = range(old + 1, len(text) + 1)
        if not (may_stop and any(text.endswith(self._stops, 0, end) for end in new_ends)):
            return None
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        start, stop = min((start, stop) for start, stop in starts if start >= 0)
        return FoundStop(stop, len(text) - start - len(stop))

    def _could_grow(self, ending: str) -> bool:
        following = bisect_right(self._stops, ending)
        return following < len(self._stops) and self._stops[following].startswith(ending)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may yet turn out to begin one."""

    def __init__(self, stops: Iterable[str], keeps_stop: bool) -> None:
        self._stops = tuple(stops)
        self._keeps_stop = keeps_stop
        self._finder = StopFinder(self._stops)
        self._held = ""
        self.may_stop = True  # Stop strings are ignored until a sample has its `min_tokens`.
        self.found: str | None = None

    def add(self, new: str) -> str:
        if self.found:
            return ""
        text = self._held + new
        if stop := self._finder.add(new, self.may_stop):
            self.found, self._held = stop.string, ""
            return text[: len(text) - stop.beyond - (0 if self._keeps_stop else len(stop.string))]
        sure = len(text) - (0 if self._keeps_stop else len(self._finder.begun))
        self._held = text[sure:]
        return text[:sure]

    def flush(self) -> str:
        """Returns the text that was held back, and starts afresh, so that no stop string spans this point."""
        held, self._held = self._held, ""
        self._finder = StopFinder(self._stops)
        return held
