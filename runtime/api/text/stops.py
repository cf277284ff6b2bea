"""Finds stop strings in text as it arrives. A character's cost does not grow with the text."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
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
        """Whether a longer stop string begins with `ending`. If any does, the next in sorted order does."""
        following = bisect_right(self._stops, ending)
        return following < len(self._stops) and self._stops[following].startswith(ending)


def stops_with_special_tokens(stops: Iterable[str], skipped: Mapping[int, str]) -> dict[str, int]:
    """The stop strings that contain a skipped special token, each with the length of its part that the text shows."""
    shown_lengths = {}
    for stop in stops:
        shown = stop
        for special in skipped.values():
            shown = shown.replace(special, "")
        if shown != stop:
            shown_lengths[stop] = len(shown)
    return shown_lengths


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may yet turn out to begin one."""

    def __init__(self, stops: Iterable[str], keeps_stop: bool, shown_lengths: Mapping[str, int] | None = None) -> None:
        """`shown_lengths` is from `stops_with_special_tokens`."""
        self._keeps_stop = keeps_stop
        self._shown_lengths = shown_lengths or {}
        self._in_text = StopFinder(stops)
        self._with_specials = StopFinder(shown_lengths) if shown_lengths else None
        self._held = ""
        self.may_stop = True  # Stop strings are ignored until a sample has its `min_tokens`.
        self.found: str | None = None

    def add(self, new: str, skipped: str | None = None) -> str:
        """Takes more text, or else a special token that is `skipped` in the text. Returns what can now be shown."""
        if self.found:
            return ""
        text = self._held + new
        found = []  # Each entry has a stop string's start and end, counted back from the text's end, and the string.
        if stop := self._in_text.add(new, self.may_stop):
            found.append((stop.beyond + len(stop.string), stop.beyond, stop.string))
        unsure = len(self._in_text.begun)
        if self._with_specials:
            if stop := self._with_specials.add(skipped or new, self.may_stop):
                found.append((stop.beyond + self._shown_lengths[stop.string], stop.beyond, stop.string))
            unsure = max(unsure, len(self._with_specials.begun))
        if found:
            start, end, self.found = max(found)
            self._held = ""
            return text[: max(0, len(text) - (end if self._keeps_stop else start))]
        sure = len(text) if self._keeps_stop else max(0, len(text) - unsure)
        self._held = text[sure:]
        return text[:sure]

    def flush(self) -> str:
        """Returns the text that was held back. No stop string in the text then spans this point."""
        held = self._held
        self._held = self._in_text.begun = ""
        return held
