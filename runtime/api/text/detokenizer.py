"""Turns a sample's tokens into text as they arrive, up to any stop string."""

import codecs
from collections.abc import Mapping
from itertools import filterfalse

from runtime.api.text.stops import StopFilter
from runtime.api.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, skipped: Mapping[int, str], opening: bool, stops: StopFilter | None = None
    ) -> None:
        """The text leaves out the `skipped` tokens. `opening` is whether it follows no other text."""
        self._skipped = skipped
        self._tokenizer = tokenizer
        self.opening = opening
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._broken = 0  # How many U+FFFD trail the text. They are shown only if more text follows.
        self.settled: list[str] = []  # The pieces of text that no later token can change.

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any."""
        skipped = self._skipped.get(token)
        new = "" if skipped else self._characters(self._tokenizer.bytes_of(token, self.opening))
        if self._stops is None:
            self.settled.append(new)
            return None
        self._stops.may_stop = may_stop
        self.settled.append(self._stops.add(new, skipped))
        return self._stops.found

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

    def finish(self) -> None:
        """Settles the text that was held back because it might have begun a stop string."""
        if self._stops:
            self.settled.append(self._stops.flush())
