"""`num_speculative_tokens="auto"`: which drafts are worth their time, from what is measured."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from runtime.costs import MOST_RISE, CostCurve


def tokens_per_round(acceptance: float, depth: int) -> float:
    """1 + a + ... + a^depth: the target's own token, and each draft that has only right ones before it."""
    return sum(acceptance**accepted for accepted in range(depth + 1))


class Acceptance:
    """The share of recent drafts that were right."""

    _PRIOR, _PRIOR_WEIGHT = 0.6, 3.0

    def __init__(self) -> None:
        self._accepted = self._PRIOR * self._PRIOR_WEIGHT
        self._verified = self._PRIOR_WEIGHT

    @property
    def rate(self) -> float:
        return self._accepted / self._verified

    def observe(self, accepted: int, verified: int, memory: int) -> None:
        keep = min(1.0, memory / self._verified) if verified else 1.0
        self._accepted, self._verified = self._accepted * keep + accepted, self._verified * keep + verified


class Terms(NamedTuple):
    """What a batch can expect of its next rounds."""

    depth: int  # the best one for all its sequences alike
    token_seconds: float  # that each token then takes. So a draft is worth this, times its chance


class DepthController:
    _MARGIN = 1.04  # speculation must win by more than the estimates' noise
    _PROBE_SHARE = 0.015  # of the time, spent on depths that it would not choose
    _PROBE_PRICES = 0.4, 1.0  # the least and the most that it saves up for one, in plain steps
    _ROWS_AHEAD = 4  # over which a row's price is averaged, since kernels take rows in tiles

    def __init__(self, max_depth: int, target: CostCurve, draft: CostCurve | None) -> None:
        """The curves give a forward's seconds by rows; a drafter with no curve is free."""
        self.max_depth, self.target, self.draft = max_depth, target, draft
        self._acceptance = Acceptance()
        self._savings = 0.0  # for probes, in plain steps
        self._probe_depths = itertools.cycle(sorted(range(max_depth + 1), key=lambda depth: (depth % 2, not depth)))
        self._probe_depth = next(self._probe_depths)
        self._speculating = True

    def _drafting(self, rows: int) -> float:
        return self.draft(rows) if self.draft else 0.0

    def choose(self, batch: int, backlog: int = 0, remaining: float = 64, draft_weight: float = 1) -> Terms:
        """For `batch` decoding sequences that have about `remaining` tokens each to go.

        `backlog` is the tokens that the drafter must read first. `draft_weight` is the share of forwards that wait
        for drafting: in a pipeline with idle stages, only some of the ticks.
        """
        draft_step = draft_weight * self._drafting(batch)
        catching_up = (draft_weight * self._drafting(batch + backlog) - draft_step) / remaining
        plain = self.target(batch)
        seconds = [plain / self._MARGIN]  # for a token of each sequence, by depth
        for depth in range(1, self.max_depth + 1):
            round_seconds = self.target(batch * (depth + 1)) + depth * draft_step
            seconds.append(round_seconds / tokens_per_round(self._acceptance.rate, depth) + catching_up)
        depth = seconds.index(min(seconds))
        self._speculating = depth > 0
        # Lookup alone has drafts in only some rounds.
        return Terms(depth, (seconds[depth] if depth and self.draft else plain) / batch)

    def worth_a_forward(self, chances: Sequence[float], rows: int, token_seconds: float) -> int:
        """How many sequences should get one more draft, of those whose tails have these `chances`, highest first.

        A draft that comes out unsure is dropped again, so its row is paid for about as often as it is right.
        """
        best_gain, best_count, worth = 0.0, 0, 0.0
        for count, chance in enumerate(chances, 1):
            worth += chance * token_seconds
            ahead = range(1, self._ROWS_AHEAD + 1)
            price = min((self.target(rows + more * count) - self.target(rows)) / more for more in ahead)
            if (gain := self._acceptance.rate * (worth - price) - self._drafting(count)) > best_gain:
                best_gain, best_count = gain, count
        return best_count

    def worth_a_row(self, chances: Sequence[float], rows: int, token_seconds: float) -> int:
        """How many drafts to verify beside `rows`, of those with these `chances`, highest first."""
        expected_tokens = itertools.accumulate(chances, initial=0.0)
        gains = [tokens * token_seconds - self.target(rows + count) for count, tokens in enumerate(expected_tokens)]
        return gains.index(max(gains))

    def probe(self, batch: int, terms: Terms, backlog: int) -> int | None:
        """A depth to try now: for the batch, or at depth 0 for one sequence, which is `backlog` tokens behind.

        Estimates that rule a depth out are corrected only by trying it, so even a hopeless one has its turn.
        """
        self._savings += self._PROBE_SHARE
        least, most = self._PROBE_PRICES
        depth = self._probe_depth
        drafting = batch if terms.depth else 1
        if self._savings < least:
            return None
        seconds = self._drafting(drafting + backlog) + (depth - 1) * self._drafting(drafting) if depth else 0.0
        loss = self._loss(batch, drafting, depth, seconds, terms)
        if self._savings < min(loss, most):
            return None
        self._probe_depth = next(self._probe_depths)
        # One draft shows whether drafting has become cheap again, and leaves the least to pay off if it has not.
        return 1 if loss > most and not terms.depth else depth

    def pay_for_probe(self, batch: int, depth: int, drafting_seconds: float, terms: Terms) -> None:
        loss = self._loss(batch, batch if terms.depth else 1, depth, drafting_seconds, terms)
        least, most = self._PROBE_PRICES
        # A probe that met a busy machine must not put off those that would show it to be free again.
        self._savings -= min(max(loss, least), 2 * most)

    def _loss(self, batch: int, drafting: int, depth: int, drafting_seconds: float, terms: Terms) -> float:
        """Of a round in which `drafting` sequences have that depth, in plain steps."""
        seconds = drafting_seconds + self.target(batch + drafting * depth)
        tokens = batch + drafting * (tokens_per_round(self._acceptance.rate, depth) - 1)
        return (seconds - tokens * terms.token_seconds) / self.target(batch)

    def observe_drafting(self, rows: int, seconds: float) -> None:
        """Of one forward. At depth 0 it is the first in a long while, and says more than all those before."""
        if self.draft and self._speculating:
            self.draft.observe(rows, seconds)
        elif self.draft:
            self.draft.scale(min(seconds / self.draft(rows), MOST_RISE))

    def observe_round(self, batch: int, depth: int, seconds: float) -> None:
        """Of one whose parts were not timed."""
        ratio = seconds / (self.target(batch * (depth + 1)) + depth * self._drafting(batch))
        for curve in filter(None, (self.target, self.draft)):
            curve.keep_pace(ratio)

    def observe(self, accepted: int, verified: int) -> None:
        # Probes are rare, so older evidence has to give way to them sooner.
        self._acceptance.observe(accepted, verified, memory=100 if self._speculating else 8)
