"""The index behind prompt lookup: where a sequence's last few tokens stood before."""

LONGEST_MATCH = 16
_MOST_TRIES = 32  # A search tries this many of the places where the last two tokens stood, latest first.

Match = tuple[int, list[int]]  # how many tokens matched, and the tokens that followed them
NO_MATCH: Match = (0, [])


class NgramIndex:
    """Chains the places where each pair of tokens ends, as a compressor does, so a search takes constant time."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._latest: dict[int, int] = {}  # Each pair, packed into one integer, maps to the last place where it ends.
        self._earlier = [0]  # Each place links to the one before it with the same pair, or to 0 if there is none.
        self._indexed = 1  # The places before this one are in the index. No pair ends at place 0.

    def find(self, tokens: list[int], committed: int, end: int, count: int) -> Match:
        """The longest earlier match of the end of `tokens[:end]`, and the `count` tokens that followed it.

        Only the `committed` tokens are indexed, since they never change.
        """
        latest = self._latest
        earlier = self._earlier
        earlier += [0] * (committed - self._indexed)
        for place in range(self._indexed, committed):
            pair = tokens[place - 1] << 32 | tokens[place]
            if pair in latest:
                earlier[place] = latest[pair]
            latest[pair] = place
        self._indexed = committed

        last = end - 1
        pair = tokens[last - 1] << 32 | tokens[last]
        if not last or pair not in latest:
            return NO_MATCH
        place = earlier[last] if latest[pair] == last else latest[pair]
        best_length = best_place = 0
        for _ in range(_MOST_TRIES):
            if not place or best_length == LONGEST_MATCH:
                break
            length = 2
            while length < LONGEST_MATCH and length <= place and tokens[place - length] == tokens[last - length]:
                length += 1
            if length > best_length:
                best_length = length
                best_place = place
            place = earlier[place]
        if not best_length:
            return NO_MATCH
        copy_from = best_place + 1
        if copy_from + count <= end:
            return best_length, tokens[copy_from : copy_from + count]
        loop = tokens[copy_from:end]  # A match so near the end means that the sequence is repeating these tokens.
        return best_length, (loop * count)[:count]
