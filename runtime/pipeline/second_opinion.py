"""Prompt lookup beside the adapter. One layer copies poorly, and text often quotes its prompt or itself."""

import math
from collections import defaultdict
from typing import NamedTuple

from runtime.engine.depth import Acceptance
from runtime.engine.drafters import look_up


class Opinion(NamedTuple):
    token: int
    record: Acceptance  # of opinions like this one


class SecondOpinion:
    def __init__(self) -> None:
        # By the length of the match, whether the adapter agrees, and whether the request is greedy.
        self._records: dict[tuple[int, bool, bool], Acceptance] = defaultdict(Acceptance)

    def improve(self, tokens: list[int], greedy: bool, draft: int, logprob: float) -> tuple[int, float, Opinion | None]:
        """The lookup's token and logprob if its record beats the adapter's probability; else the adapter's."""
        length, following = look_up(tokens, 1)
        if not following:
            return draft, logprob, None
        opinion = Opinion(following[0], self._records[length, following[0] == draft, greedy])
        if opinion.record.rate > math.exp(logprob):
            return opinion.token, math.log(opinion.record.rate), opinion
        return draft, logprob, opinion
