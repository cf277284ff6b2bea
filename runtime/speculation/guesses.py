"""Guesses at a token, and how right each kind of guess has been."""

from typing import NamedTuple


class TrackRecord:
    """How much more often than expected one kind of opinion has been right, of late."""

    __slots__ = ("_weight", "surplus")
    _FIRST_WEIGHT, _MEMORY = 2, 200  # in opinions

    def __init__(self) -> None:
        self.surplus, self._weight = 0.0, self._FIRST_WEIGHT

    def observe(self, surplus: float) -> None:
        self._weight += self._weight < self._MEMORY
        self.surplus += (surplus - self.surplus) / self._weight


class Opinion(NamedTuple):
    token: int
    expected: float  # its chance of being right, before the record is heard
    record: TrackRecord

    @property
    def chance(self) -> float:
        return min(1.0, max(0.0, self.expected + self.record.surplus))


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if the guesses before it are
    opinions: tuple[Opinion, ...]  # all that were heard. The overruled ones learn too

    def learn(self, true_token: int) -> None:
        for token, expected, record in self.opinions:
            record.observe((token == true_token) - expected)
