"""Prompt lookup beside the adapter. One layer copies poorly, and text often quotes its prompt or itself."""

import math
from collections import defaultdict
from typing import NamedTuple

from runtime.engine.depth import Acceptance
from runtime.engine.sequence import Sequence


class Hint(NamedTuple):
    """The lookup's token, and how such hints have fared."""

    token: int
    if_disputed: Acceptance  # by the adapter
    if_agreed: Acceptance

    def record(self, draft: int) -> Acceptance:
        return self.if_agreed if draft == self.token else self.if_disputed

    def improve(self, draft: int, logprob: float) -> tuple[int, float]:
        """Its own token and logprob if its record beats the adapter's probability; else the adapter's."""
        own = math.log(max(self.record(draft).rate, 1e-9))
        return (self.token, own) if own > logprob else (draft, logprob)


class SecondOpinion:
    def __init__(self) -> None:
        # By the length of the match, whether the request is greedy, and whether the adapter agrees.
        self._records: dict[tuple[int, bool, bool], Acceptance] = defaultdict(Acceptance)

    def hint(self, sequence: Sequence) -> Hint | None:
        """It needs no draft, so it can be found while the adapter runs."""
        length, following = sequence.look_up(1)
        if not following:
            return None
        greedy = sequence.rule.temperature == 0
        return Hint(following[0], self._records[length, greedy, False], self._records[length, greedy, True])
