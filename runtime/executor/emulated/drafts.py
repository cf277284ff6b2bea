"""How an emulated card's drafts miss: as those of a real pair of models did, in a record from `bench.draft_record`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.stored import Format, check_types

RANKS = 16  # A record tells this many ranks apart: the draft's, and those of its runners-up.
_FORMAT = Format("outrider-draft-record", version=1)
_BUNDLED = Path(__file__).with_name("draft_record.json")
_BINS = 20
_MOST_LOG_ODDS = 40.0

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class DraftRecord:
    """Positions in bins by the drafter's confidence, which is the probability that it gave its own draft."""

    source: str
    confidences: list[float]  # each bin's mean, in rising order
    # [bins, RANKS + 1]: how often the target's token had each rank among the drafter's. The last counts all others.
    ranks: list[list[int]]

    @classmethod
    def of(cls, source: str, confidences: Sequence[float], ranks: Sequence[int]) -> "DraftRecord":
        """Sorts positions into bins of equal size. A position's rank is 0 if the draft was right."""
        bins = np.array_split(np.argsort(confidences), min(_BINS, len(ranks)))
        means = [round(float(np.mean(np.take(confidences, each))), 5) for each in bins]
        counts = [np.bincount(np.take(ranks, each).clip(max=RANKS), minlength=RANKS + 1).tolist() for each in bins]
        return cls(source, means, counts)

    @classmethod
    def read(cls, file: str | Path | None = None) -> "DraftRecord":
        path = Path(file or _BUNDLED).expanduser()
        stored = _FORMAT.read(path)
        check_types(stored, cls.__annotations__, path, required=True)
        record = cls(stored["source"], stored["confidences"], stored["ranks"])
        if not 0 < len(record.ranks) == len(record.confidences) or not all(0 <= p <= 1 for p in record.confidences):
            raise ValueError(f"{path} is not valid: each row of ranks needs a confidence from 0 to 1")
        if not all(len(row) == RANKS + 1 and min(row) >= 0 and any(row) for row in record.ranks):
            raise ValueError(f"{path} is not valid: a row of ranks needs {RANKS + 1} counts, not all of them 0")
        return record

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(_FORMAT.stamp(asdict(self))).replace("], [", "],\n[") + "\n")

    @property
    def acceptance(self) -> float:
        return sum(row[0] for row in self.ranks) / sum(map(sum, self.ranks))

    def runners_up(self) -> Floats:
        """After a miss, the chance that the target's token is the first runner-up, the second, and so on."""
        misses = np.sum(self.ranks, axis=0)[1:]
        return misses[:-1] / max(1, misses.sum())


class Draws(NamedTuple):
    confidences: Floats
    ranks: NDArray[np.int64]  # the rank of the target's token among the drafter's, or RANKS if it is further down


def _shifted(chances: Floats, log_odds: float) -> Floats:
    odds = chances / (1 - chances) * np.exp(log_odds)
    return odds / (1 + odds)


def _shift_to(acceptance: float, accuracies: Floats, shares: Floats) -> float:
    """Bisects for the log-odds that bring the bins' mean accuracy to `acceptance`."""
    low, high = -_MOST_LOG_ODDS, _MOST_LOG_ODDS
    while high - low > 1e-9:
        shift = (low + high) / 2
        if shares @ _shifted(accuracies, shift) < acceptance:
            low = shift
        else:
            high = shift
    return shift


class DraftScript:
    """A record, made easier or harder until its drafts have a given acceptance.

    Every bin's confidence and accuracy move by the same log-odds, so the one stays as far from the other as it was.
    """

    def __init__(self, record: DraftRecord, acceptance: float) -> None:
        counts = np.array(record.ranks, np.float64)
        self._shares = counts.sum(1) / counts.sum()
        half_a_position = 0.5 / counts.sum(1)  # This keeps the odds of a bin that never missed finite.
        accuracies = (counts[:, 0] / counts.sum(1)).clip(half_a_position, 1 - half_a_position)
        shift = _shift_to(acceptance, accuracies, self._shares)
        self._accuracies = _shifted(accuracies, shift)
        self._confidences = _shifted(np.clip(record.confidences, 1e-5, 1 - 1e-5), shift)
        misses = counts[:, 1:]
        misses[misses.sum(1) == 0, -1] = 1
        miss_chances = misses * ((1 - self._accuracies) / misses.sum(1))[:, None]
        rank_chances = np.column_stack([self._accuracies, miss_chances])  # [bins, RANKS + 1]
        self._up_to_bin = self._shares.cumsum()[:-1]
        self._up_to_rank = rank_chances.cumsum(1)[:, :-1]
        self._bin_middles = self._shares.cumsum() - self._shares / 2

    def draw(self, for_confidence: Floats, for_rank: Floats) -> Draws:
        """Turns two uniform numbers for each position into its draft's confidence, and the target's rank."""
        bins = np.searchsorted(self._up_to_bin, for_confidence)
        ranks = (for_rank[:, None] >= self._up_to_rank[bins]).sum(1)
        return Draws(np.interp(for_confidence, self._bin_middles, self._confidences), ranks)

    def accuracy_after_dropping(self, share: float) -> float:
        """The acceptance of the drafts that are left when that share of the least confident is dropped."""
        kept = (self._shares.cumsum() - share).clip(0, self._shares)
        return float(kept @ self._accuracies / kept.sum())
