"""Estimates each draft's chance of acceptance, and so chooses between a drafter's token and prompt lookup's."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass

from runtime.sequences.ngrams import LONGEST_MATCH
from runtime.sequences.sequence import Estimate

# Drafts are put in buckets by the drafter's probability, and by the length of lookup's match.
_PROBABILITY_EDGES = (0.25, 0.5, 0.75, 0.9)
_LOW, _EVEN, _HIGH, _SURE = _PROBABILITY_EDGES
_BUCKET_OF_MATCH = [bisect((3, 4, 8, LONGEST_MATCH), length) for length in range(LONGEST_MATCH + 1)]
_PRIOR_OF_MATCH = (0.25, 0.4, 0.6, 0.8, 0.88)  # by bucket
_MEMORY = 200  # predictions of one bucket


@dataclass(slots=True)
class _Calibration:
    """How much more often than predicted the tokens of one bucket have been right, as a moving average."""

    bias: float = 0.0
    weight: int = 2


class AcceptanceEstimator:
    """A draft's chance is its proposer's prior plus the bias of its bucket.

    An `Estimate` lists every (token, prior, bucket) that was considered, so the overruled proposer learns too.
    """

    def __init__(self) -> None:
        self._buckets: dict[tuple[object, ...], _Calibration] = defaultdict(_Calibration)
        self.accepted = self.verified = 0  # drafts, since the depth controller last took these counts

    def estimate(
        self, token: int | None, probability: float, copied: int | None, length: int, greedy: bool
    ) -> Estimate:
        """The likelier of a drafter's `token` and the one that lookup `copied` after a match of that `length`."""
        buckets = self._buckets
        match = _BUCKET_OF_MATCH[length if length < LONGEST_MATCH else LONGEST_MATCH]
        confidence = (probability >= _LOW) + (probability >= _EVEN) + (probability >= _HIGH) + (probability >= _SURE)
        if copied is None:
            assert token is not None
            predictions = [(token, probability, buckets["drafter", greedy, confidence])]
        else:
            prior = _PRIOR_OF_MATCH[match]
            predictions = [(copied, prior, buckets["lookup", greedy, match])]
            if token == copied:
                higher_prior = probability if probability > prior else prior
                predictions += [(token, higher_prior, buckets["both", greedy, confidence, match])]
            elif token is not None:  # In a dispute, lookup is believed only as far as it has won such disputes.
                drafters = buckets["disputed drafter", greedy, confidence, match]
                lookups = buckets["disputed lookup", greedy, confidence, match]
                dispute = [(copied, 0.0, lookups), (token, probability, drafters)]
                lookup_wins = lookups.bias > max(0.0, probability + drafters.bias)
                predictions += reversed(dispute) if lookup_wins else dispute
        winner, prior, calibration = predictions[-1]
        chance = prior + calibration.bias
        return winner, (chance if chance < 1 else 1.0) if chance > 0 else 0.0, predictions

    def overrules_below(self, length: int, greedy: bool) -> float:
        """The drafter's probability below which a match of that `length` overrules it. A device can apply that."""
        low = 0.0
        for high in (*_PROBABILITY_EDGES, 1.0):
            winner, _, _ = self.estimate(0, (low + high) / 2, 1, length, greedy)
            if winner == 0:
                break
            low = high
        return low

    def learn(self, estimates: dict[int, Estimate], tokens: list[int], positions: range) -> None:
        """Scores the estimates for these `positions` against the target's `tokens`, and removes them."""
        for position in positions:
            if position not in estimates:
                continue
            draft, _, predictions = estimates[position]
            del estimates[position]
            self.accepted += draft == tokens[position]
            self.verified += 1
            for token, prior, calibration in predictions:
                calibration.weight += calibration.weight < _MEMORY
                error = (token == tokens[position]) - prior
                calibration.bias += (error - calibration.bias) / calibration.weight
