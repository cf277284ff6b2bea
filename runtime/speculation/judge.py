"""Weighs a drafter's tokens against prompt lookup's. A small model copies poorly, and text often quotes itself."""

from bisect import bisect
from collections import defaultdict
from typing import NamedTuple

from runtime.model.chunk import Chunk, Drafts, RoundResult, SampledTokens
from runtime.sequences.sequence import Sequence
from runtime.speculation.guesses import Guess, Opinion, TrackRecord
from runtime.speculation.lookup import LONGEST_MATCH

# Records are kept by grade: of the drafter's probability, and of the length of the lookup's match.
_PROBABILITY_GRADES = (0.25, 0.5, 0.75, 0.9)
_MATCH_GRADES = (3, 4, 8, LONGEST_MATCH)
_EXPECTED_OF_MATCH = (0.25, 0.4, 0.6, 0.8, 0.88)  # by grade
_SURE = 0.9  # the lookup's chance, beyond which a drafter's forward would add less than it costs


class Hint(NamedTuple):
    """The lookup's token."""

    token: int
    matched: int  # tokens before it


class Judge:
    def __init__(self, looks_up: bool = True) -> None:
        self.looks_up = looks_up
        self._records: dict[tuple[object, ...], TrackRecord] = defaultdict(TrackRecord)
        self._right = self._checked = 0

    def hint(self, sequence: Sequence) -> Hint | None:
        matched, following = sequence.look_up(1) if self.looks_up else (0, [])
        return Hint(following[0], matched) if following else None

    def _lookup_alone(self, hint: Hint, greedy: bool) -> Opinion:
        match = bisect(_MATCH_GRADES, hint.matched)
        return Opinion(hint.token, _EXPECTED_OF_MATCH[match], self._records["lookup", greedy, match])

    def _dispute(self, token: int, probability: float, hint: Hint, greedy: bool) -> tuple[Opinion, Opinion]:
        """The drafter's side, and the lookup's, which is believed only as far as its record goes."""
        case = greedy, bisect(_PROBABILITY_GRADES, probability), bisect(_MATCH_GRADES, hint.matched)
        drafters = Opinion(token, probability, self._records["disputed drafter", case])
        return drafters, Opinion(hint.token, 0.0, self._records["disputed lookup", case])

    def weigh(self, token: int, probability: float, hint: Hint | None, greedy: bool) -> Guess:
        """The likelier of a drafter's token and the hint."""
        grade = bisect(_PROBABILITY_GRADES, probability)
        if hint is None:
            alone = Opinion(token, probability, self._records["drafter", greedy, grade])
            return Guess(token, alone.chance, (alone,))
        lookup = self._lookup_alone(hint, greedy)
        if token == hint.token:
            record = self._records["both", greedy, grade, bisect(_MATCH_GRADES, hint.matched)]
            both = Opinion(token, max(probability, lookup.expected), record)
            return Guess(token, both.chance, (both, lookup))
        drafters, lookups = self._dispute(token, probability, hint, greedy)
        winner = lookups if lookups.chance > drafters.chance else drafters
        return Guess(winner.token, winner.chance, (drafters, lookups, lookup))

    def overrules_below(self, hint: Hint, greedy: bool) -> float:
        """`weigh` as one number, for a device: the drafter's probability below which it loses to the hint."""
        low = 0.0
        for high in (*_PROBABILITY_GRADES, 1.0):
            drafters, lookups = self._dispute(hint.token, (low + high) / 2, hint, greedy)
            if lookups.chance <= drafters.chance:
                break
            low = high
        return low

    def is_sure(self, sequence: Sequence) -> bool:
        """Whether the lookup can do without a drafter."""
        hint = self.hint(sequence)
        return hint is not None and self._lookup_alone(hint, sequence.rule.greedy).chance > _SURE

    def add_drafts(self, sequence: Sequence, drafts: Drafts) -> None:
        """Lengthens the tail, up to the first draft that is overruled: those after it stood on it."""
        greedy = sequence.rule.greedy
        for token, probability in zip(drafts.tokens, drafts.probabilities, strict=True):
            guess = self.weigh(token, probability, self.hint(sequence), greedy)
            sequence.add_guess(guess)
            if guess.token != token:
                sequence.forget_kv_from(len(sequence.tokens) - 1)
                return

    def add_round(self, sequence: Sequence, result: RoundResult) -> None:
        """Lengthens the tail by the drafts that a device has chosen, as far as there is room."""
        steps = zip(result.drafts[: sequence.room], *result.own_drafts, strict=False)
        for draft, own_token, probability in steps:
            guess = self.weigh(own_token, probability, self.hint(sequence), sequence.rule.greedy)
            sequence.add_guess(guess._replace(token=draft))

    def add_copy(self, sequence: Sequence, count: int) -> None:
        """Lengthens the tail by what followed its last tokens before, if they stood anywhere."""
        matched, following = sequence.look_up(count) if self.looks_up and count > 0 else (0, [])
        for copied, token in enumerate(following):
            lookup = self._lookup_alone(Hint(token, matched + copied), sequence.rule.greedy)
            sequence.add_guess(Guess(token, lookup.chance, (lookup,)))

    def verify(self, sequence: Sequence, chunk: Chunk, draws: SampledTokens) -> bool:
        """`Sequence.verify`, learnt from. The target's own token also judges a guess that was not worth a row."""
        guesses, first = sequence.guesses, sequence.committed
        no_rejection = sequence.verify(chunk, draws)
        if guesses:
            for guess, token in zip(guesses, sequence.tokens[first : sequence.committed], strict=False):
                guess.learn(token)
                self._right += guess.token == token
                self._checked += 1
            sequence.guesses = []
        return no_rejection

    def take_counts(self) -> tuple[int, int]:
        """The guesses that were right, and those that were checked, since the last call."""
        counts = (self._right, self._checked)
        self._right = 0
        self._checked = 0
        return counts
