"""`num_speculative_tokens="auto"`: chooses how many drafts are worth their time, from costs and acceptance."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from runtime.costs import MOST_RISE, CostModel

_PRIOR_ACCEPTANCE = 0.6
_PRIOR_DRAFTS = 3.0  # The prior weighs as much as this many verified drafts.
_MARGIN = 1.04  # On the target's own device, speculation must win by more than the estimates' noise.
_PROBE_SHARE = 0.015  # This share of the time goes to probes: rounds at depths that would not be chosen.
_LEAST_PROBE_PRICE = 0.4  # A probe's price is counted in plain steps.
_MOST_PROBE_PRICE = 1.0
_ROWS_AHEAD = 4  # A row's price is averaged over this many, since kernels take rows in tiles.


def tokens_per_round(acceptance: float, depth: int) -> float:
    """1 + a + ... + a^depth: the target's own token, and each draft that has only right ones before it."""
    return sum([acceptance**accepted for accepted in range(depth + 1)])


def best_depth(round_seconds: Sequence[float], acceptance: float, overhead: float = 0.0) -> tuple[int, float]:
    """The depth that makes tokens soonest, and a token's seconds at it, given a round's seconds at each depth.

    `overhead` is what speculating at all adds to each token.
    """
    seconds = [each / tokens_per_round(acceptance, depth) + overhead for depth, each in enumerate(round_seconds)]
    seconds[0] = round_seconds[0]
    return seconds.index(min(seconds)), min(seconds)


class DepthChoice(NamedTuple):
    """How a batch's next round drafts."""

    depth: int = 0
    token_seconds: float = 0.0  # what a token is worth under `auto`; a draft is worth that times its chance
    batch: int = 0  # the sequences in the round
    probing: int = 0  # the sequences that draft, if the round is a probe

    @property
    def is_adaptive(self) -> bool:
        """Whether each sequence gets the depth that its own drafts' chances pay for."""
        return self.token_seconds > 0 and not self.probing


class DepthController:
    """Chooses each round's depth, and learns the costs and the acceptance that it chooses by."""

    def __init__(
        self, max_depth: int, target: CostModel, draft: CostModel | None, memory: int = 100, probe_memory: int = 8
    ) -> None:
        """A drafter with no cost model is free.

        The acceptance is averaged over `memory` drafts; or at depth 0, where only rare probes draft, `probe_memory`.
        """
        self.max_depth = max_depth
        self.target = target
        self.draft = draft
        self.depth = max_depth  # This is the depth that was last chosen.
        self._memory = memory
        self._probe_memory = probe_memory
        self._accepted = _PRIOR_ACCEPTANCE * _PRIOR_DRAFTS
        self._verified = _PRIOR_DRAFTS
        self.acceptance = _PRIOR_ACCEPTANCE
        self._savings = 0.0  # This many plain steps' time has been saved up for probes.
        # Probes try the even depths, then depth 0, and then the odd ones.
        self._probe_depths = itertools.cycle(sorted(range(max_depth + 1), key=lambda depth: (depth % 2, not depth)))
        self._probe_depth = next(self._probe_depths)

    def _drafting(self, requests: int, depth: int = 1, backlog: int = 0) -> float:
        return self.draft.drafting(requests, depth, backlog=backlog) if self.draft else 0.0

    def choose_from(self, round_seconds: Sequence[float], overhead: float = 0.0) -> float:
        """Sets `depth` to the `best_depth` at the measured acceptance, and returns a token's seconds at it."""
        self.depth, token_seconds = best_depth(round_seconds, self.acceptance, overhead)
        return token_seconds

    def choose(self, batch: int, backlog: int = 0, remaining: float = 64, draft_weight: float = 1) -> DepthChoice:
        """Chooses for a drafter on the target's device, and `batch` sequences with about `remaining` tokens to go.

        `backlog` is the tokens that the drafter must read first. `draft_weight` is the share of forwards that wait
        for drafting: in a pipeline with idle stages, only some ticks do.
        """
        depths = range(self.max_depth + 1)
        rounds = [self.target.verification(batch, each) + draft_weight * self._drafting(batch, each) for each in depths]
        plain = rounds[0]
        catching_up = draft_weight * (self._drafting(batch, 1, backlog) - self._drafting(batch)) if backlog else 0.0
        seconds = self.choose_from([plain / _MARGIN, *rounds[1:]], catching_up / remaining)
        # Lookup alone has drafts in only some rounds, so its tokens are worth a plain step.
        worth = seconds if self.depth and self.draft else plain
        return DepthChoice(self.depth, worth / batch, batch)

    def worth_a_forward(self, chances: Sequence[float], rows: int, token_seconds: float) -> int:
        """How many sequences should get one more draft, of those whose tails have these `chances`, highest first.

        A draft that comes out unsure is dropped again, so its row is paid for about as often as it is right.
        """
        best_count = 0
        best_gain = worth = 0.0
        base_seconds = self.target.forward(rows)
        for count, chance in enumerate(chances, 1):
            worth += chance * token_seconds
            ahead = range(1, _ROWS_AHEAD + 1)
            price = min([(self.target.forward(rows + more * count) - base_seconds) / more for more in ahead])
            gain = self.acceptance * (worth - price) - self._drafting(count)
            if gain > best_gain:
                best_gain = gain
                best_count = count
        return best_count

    def worth_a_row(self, chances: Sequence[float], rows: int, token_seconds: float) -> int:
        """How many drafts to verify beside `rows`, of those with these `chances`, highest first."""
        expected_tokens = enumerate(itertools.accumulate(chances, initial=0.0))
        gains = [tokens * token_seconds - self.target.forward(rows + count) for count, tokens in expected_tokens]
        return gains.index(max(gains))

    def least_chance(self, batch: int, token_seconds: float) -> float:
        """The chance at which a draft pays for its row, where the drafts that will share its batch are not known."""
        deepest_rows = self.target.verification(batch, self.depth) - self.target.verification(batch, self.depth - 1)
        return deepest_rows / batch / token_seconds

    def probe(self, choice: DepthChoice, backlog: int) -> DepthChoice:
        """A probe in place of `choice`, once one has been saved up for. Only a probe can correct a hopeless estimate.

        At depth 0 just one sequence drafts. `backlog` is what the drafter must read first for the probe.
        """
        self._savings += _PROBE_SHARE
        if self._savings < _LEAST_PROBE_PRICE:
            return choice
        probe = choice._replace(depth=self._probe_depth, probing=choice.batch if choice.depth else 1)
        loss = self._loss(probe, self._drafting(probe.probing, probe.depth, backlog))
        if self._savings < min(loss, _MOST_PROBE_PRICE):
            return choice
        self._probe_depth = next(self._probe_depths)
        # One draft shows whether drafting has become cheap again, and leaves the least to pay off if it has not.
        return probe._replace(depth=1) if loss > _MOST_PROBE_PRICE and not choice.depth else probe

    def pay_for_probe(self, probe: DepthChoice, drafting_seconds: float) -> None:
        price = max(self._loss(probe, drafting_seconds), _LEAST_PROBE_PRICE)
        # A probe that met a busy machine must not put off those that would show the machine to be free again.
        self._savings -= min(price, 2 * _MOST_PROBE_PRICE)

    def _loss(self, probe: DepthChoice, drafting_seconds: float) -> float:
        """What a probe takes beyond the worth of its tokens, in plain steps."""
        seconds = drafting_seconds + self.target.forward(probe.batch + probe.probing * probe.depth)
        tokens = probe.batch + probe.probing * (tokens_per_round(self.acceptance, probe.depth) - 1)
        return (seconds - tokens * probe.token_seconds) / self.target.forward(probe.batch)

    def observe_drafting(self, requests: int, seconds: float, depth: int = 1) -> None:
        """Learns from the drafter's time. While no depth pays, a timing is rare, and so counts in full."""
        if not self.draft:
            return
        ratio = seconds / self.draft.drafting(requests, depth)
        if self.depth:
            self.draft.observe(requests, ratio * self.draft.forward(requests))
        else:
            self.draft.by_rows.scale(min(ratio, MOST_RISE))

    def observe_round(self, batch: int, depth: int, seconds: float) -> None:
        """Learns from a round whose drafting and verification were timed together."""
        ratio = seconds / (self.target.verification(batch, depth) + self._drafting(batch, depth))
        for costs in filter(None, (self.target, self.draft)):
            costs.by_rows.keep_pace(ratio)

    def observe_acceptance(self, accepted: int, verified: int) -> None:
        if verified:
            memory = self._memory if self.depth else self._probe_memory
            keep = min(1.0, memory / self._verified)
            self._accepted = self._accepted * keep + accepted
            self._verified = self._verified * keep + verified
            self.acceptance = self._accepted / self._verified
