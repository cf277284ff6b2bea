"""Prompt lookup: where a sequence's last few tokens stood before. A call's cost does not grow with the sequence."""

from array import array

LONGEST_MATCH = 16
_MOST_TRIES = 32  # of the places where the last two tokens stood, latest first


class PromptLookup:
    """Chains the places where each pair of tokens ends, as a compressor does."""

    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by pair
        self._earlier = array("i", [0])  # by place: the one before it with the same pair, or 0

    def _index(self, tokens: list[int], end: int) -> None:
        latest, earlier = self._latest, self._earlier
        for place in range(len(earlier), end):
            pair = tokens[place - 1] << 32 | tokens[place]
            earlier.append(latest.get(pair, 0))
            latest[pair] = place

    def find(self, tokens: list[int], committed: int, count: int) -> tuple[int, list[int]]:
        """The longest match's length, and the `count` tokens after it. Tokens before `committed` never change."""
        last = len(tokens) - 1
        self._index(tokens, committed)
        best_length = best_place = 0
        place = self._latest.get(tokens[last - 1] << 32 | tokens[last], 0) if last else 0
        if place == last:
            place = self._earlier[place]
        for _ in range(_MOST_TRIES):
            if not place or best_length == LONGEST_MATCH:
                break
            length = 2
            while length < LONGEST_MATCH and length <= place and tokens[place - length] == tokens[last - length]:
                length += 1
            if length > best_length:
                best_length, best_place = length, place
            place = self._earlier[place]
        following = tokens[best_place + 1 : best_place + 1 + count] if best_length else []
        return best_length, (following * count)[:count]  # a match near the end is a loop, so it goes round
