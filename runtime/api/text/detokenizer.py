"""Turns a sample's tokens into text as they arrive, up to any stop string."""

import codecs
from collections.abc import Mapping
from itertools import filterfalse

from runtime.api.text.stops import StopFinder
from runtime.api.text.tokenizer import Tokenizer
from runtime.model.sampling.params import SamplingParams

_BROKEN = "\ufffd"


def stops_with_special_tokens(skipped: Mapping[int, str], params: SamplingParams) -> dict[str, int]:
    """The stop strings that contain a skipped special token, each with the length of its part that the text shows."""
    shown_lengths = {}
    for stop in params.stop or ():
        shown = stop
        for special in skipped.values():
            shown = shown.replace(special, "")
        if shown != stop:
            shown_lengths[stop] = len(shown)
    return shown_lengths


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        skipped: Mapping[int, str],
        opening: bool,
        hidden_stops: dict[str, int],
    ) -> None:
        """The text leaves out the `skipped` tokens. `opening` is whether it follows no other text.

        `hidden_stops` is from `stops_with_special_tokens`.
        """
        self._skipped = skipped
        self._tokenizer = tokenizer
        self._params = params
        self.opening = opening
        self._hidden_stops = hidden_stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._broken = 0  # How many U+FFFD trail the text. They are shown only if more text follows.
        self._in_text = StopFinder(params.stop) if params.stop else None
        self._with_specials = StopFinder(hidden_stops) if hidden_stops else None
        self.settled: list[str] = []
        self.held = ""  # Text that is held back, since it may begin a stop string.

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any."""
        skipped = self._skipped.get(token)
        new = "" if skipped else self._characters(self._tokenizer.bytes_of(token, self.opening))
        text = self.held + new
        keeps_stop = self._params.include_stop_str_in_output
        found = []  # Each stop string comes after how far before the text's end it starts, and how far it ends.
        unsure = 0
        for finder, seen in ((self._in_text, new), (self._with_specials, skipped or new)):
            if finder and (stop := finder.add(seen, may_stop)):
                own = len(stop.string) if finder is self._in_text else self._hidden_stops[stop.string]
                found.append((stop.beyond + own, stop.beyond, stop.string))
            unsure = max(unsure, len(finder.begun) if finder and not keeps_stop else 0)
        if not found:
            self._settle(text, unsure)
            return None
        start, end, string = max(found)
        self._settle(text[: max(0, len(text) - (end if keeps_stop else start))], unsure=0)
        return string

    def add_all(self, tokens: list[int]) -> None:
        """Adds many tokens at once, for a request that has no stop strings."""
        tokens = list(filterfalse(self._skipped.__contains__, tokens))
        if tokens and self.opening:
            self.settled.append(self._characters(self._tokenizer.bytes_of(tokens[0], opening=True)))
            tokens = tokens[1:]
        if tokens:
            self.settled.append(self._characters(self._tokenizer.bytes_of_all(tokens)))

    def skips(self, token: int) -> bool:
        return token in self._skipped

    def _characters(self, spelled: bytes) -> str:
        """The characters that these bytes complete. One that is split over tokens comes with its last byte."""
        decoded = self._utf8.decode(spelled)
        self.opening = False
        whole = decoded.rstrip(_BROKEN)
        if not whole:
            self._broken += len(decoded)
            return ""
        earlier = _BROKEN * self._broken
        self._broken = len(decoded) - len(whole)
        return earlier + whole

    def _settle(self, text: str, unsure: int) -> None:
        sure = max(0, len(text) - unsure)
        self.settled.append(text[:sure])
        self.held = text[sure:]

    def finish(self) -> None:
        self._settle(self.held, unsure=0)
