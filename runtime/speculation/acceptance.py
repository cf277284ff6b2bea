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
_PRIOR_OF_MATCH = (0.25, 0.4, 0.6, 0.8, 0.88)  # Each bucket of matches has a prior.
_MEMORY = 200  # A bucket's bias is averaged over about this many predictions.


@dataclass(slots=True)
class _Calibration:
    """How much more often than predicted the tokens of one bucket have been right, as a moving average."""

    bias: float = 0.0
    weight: int = 2


class AcceptanceEstimator:
    """A draft's chance is its proposer's prior plus the bias of its bucket.

    An `Estimate` lists every (token, prior, bucket) that was considered, with the winner last, so the overruled
    proposer learns too.
    """

    def __init__(self) -> None:
        self._buckets: dict[tuple[object, ...], _Calibration] = defaultdict(_Calibration)
        self.accepted = self.verified = 0  # These count drafts since the depth controller last took them.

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
                drafter_bucket = buckets["disputed drafter", greedy, confidence, match]
                lookup_bucket = buckets["disputed lookup", greedy, confidence, match]
                dispute = [(copied, 0.0, lookup_bucket), (token, probability, drafter_bucket)]
                lookup_wins = lookup_bucket.bias > max(0.0, probability + drafter_bucket.bias)
                predictions += reversed(dispute) if lookup_wins else dispute
        winner, prior, calibration = predictions[-1]
        chance = prior + calibration.bias
        if not 0 < chance < 1:
            chance = 1.0 if chance >= 1 else 0.0
        return winner, chance, predictions

    def overrules_below(self, length: int, greedy: bool) -> float:
        """The drafter's probability below which a match of that `length` overrules it. A device can apply that."""
        drafted, copied = 0, 1  # Any two different tokens make a dispute.
        low = 0.0
        for high in (*_PROBABILITY_EDGES, 1.0):
            winner, _, _ = self.estimate(drafted, (low + high) / 2, copied, length, greedy)
            if winner == drafted:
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
                if calibration.weight < _MEMORY:
                    calibration.weight += 1
                error = (token == tokens[position]) - prior
                calibration.bias += (error - calibration.bias) / calibration.weight
