"""Tokens to text as they arrive, and the stop strings in it."""

from collections.abc import Sequence

from runtime.api.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """A token's text can depend on the one before it, so each is decoded in a short window."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        # The window always begins on a whole character.
        endings = (prompt[-count:] for count in range(1, 9))
        self._window = next((end for end in endings if (text := self._decode(end)) and _INCOMPLETE not in text), [])
        self._context = len(self._window)  # its leading tokens, whose text is all out
        self._given = len(self._decode(self._window))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)

    def add(self, token: int) -> str:
        """The new text. A character that is split over tokens comes with its last byte."""
        self._window.append(token)
        decoded = self._decode(self._window)
        new = decoded.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if new and not decoded.endswith(_INCOMPLETE):
            del self._window[: self._context]
            self._context, self._given = len(self._window), len(self._decode(self._window))
        return new


def find_stop(text: str, new_characters: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """The earliest stop string that ends within the text's last `new_characters`, and where it starts."""
    starts = ((text.find(stop, max(0, len(text) - new_characters - len(stop) + 1)), stop) for stop in stops)
    return min(((start, stop) for start, stop in starts if start >= 0), default=None)


def safe_length(text: str, stops: Sequence[str]) -> int:
    """How much of the text can be streamed: all but an ending that could grow into a stop string."""
    safe = len(text)
    for stop in stops:
        start = max(0, len(text) - len(stop) + 1)
        while 0 <= (start := text.find(stop[0], start)) < safe:
            if stop.startswith(text[start:]):
                safe = start
            start += 1
    return safe
