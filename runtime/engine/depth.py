"""`num_speculative_tokens="auto"`: the depth that gives the most tokens a second, from what is measured."""

from runtime.curves import CostCurve


def tokens_per_round(acceptance: float, depth: int) -> float:
    """1 + a + ... + a^depth: the target's own token, and each draft that has only right ones before it."""
    return sum(acceptance**accepted for accepted in range(depth + 1))


class Acceptance:
    """The share of recent drafts that were right."""

    _PRIOR, _PRIOR_WEIGHT = 0.6, 3.0

    def __init__(self) -> None:
        self._accepted, self._verified = self._PRIOR * self._PRIOR_WEIGHT, self._PRIOR_WEIGHT

    @property
    def rate(self) -> float:
        return self._accepted / self._verified

    def observe(self, accepted: int, verified: int, memory: int) -> None:
        keep = min(1.0, memory / self._verified) if verified else 1.0
        self._accepted, self._verified = self._accepted * keep + accepted, self._verified * keep + verified


class DepthController:
    _MARGIN = 1.04  # speculation must win by more than the estimates' noise
    _PROBE_SHARE = 0.02  # of the time at depth 0, spent on finding out whether drafts have become good
    _HOPEFUL_RATE = 0.9

    def __init__(self, max_depth: int, target: CostCurve, draft: CostCurve | None) -> None:
        """The curves give a forward's seconds by rows; a drafter with no curve is free."""
        self._max_depth, self.target, self.draft = max_depth, target, draft
        self._acceptance = Acceptance()
        self._probe_seconds = 0.0
        self._probing = False

    def choose(self, batch: int, backlog: int = 0, remaining: float = 64, draft_weight: float = 1) -> int:
        """The depth for `batch` decoding sequences that have about `remaining` tokens each to go.

        `backlog` is the tokens that the drafter must read first. `draft_weight` is the share of forwards that wait
        for drafting: in a pipeline with idle stages, only some of the ticks.
        """
        return self._best(self._acceptance.rate, batch, backlog, remaining, draft_weight)

    def _best(self, rate: float, batch: int, backlog: int, remaining: float, draft_weight: float = 1) -> int:
        draft_step = draft_weight * self.draft(batch) if self.draft else 0.0
        catching_up = (draft_weight * self.draft(batch + backlog) - draft_step) / remaining if self.draft else 0.0
        seconds = [self.target(batch) / self._MARGIN]
        for depth in range(1, self._max_depth + 1):
            round_seconds = self.target(batch * (depth + 1)) + depth * draft_step
            seconds.append(round_seconds / tokens_per_round(rate, depth) + catching_up)
        return seconds.index(min(seconds))

    def probe(self, batch: int, backlog: int) -> bool:
        """At depth 0: whether to try one draft for one sequence, which is `backlog` tokens behind."""
        if not self._best(self._HOPEFUL_RATE, batch, 0, 1):
            return False  # even a good draft would lose
        self._probe_seconds += self._PROBE_SHARE * self.target(batch)
        cost = max(self.target(batch + 1) - self.target(batch), 0) + (self.draft(1 + backlog) if self.draft else 0)
        cost = max(cost, 4 * self._PROBE_SHARE * self.target(batch))  # a probe also stops steps from overlapping
        if self._probe_seconds < cost:
            return False
        self._probe_seconds, self._probing = 0.0, True
        return True

    def observe(self, accepted: int, verified: int) -> None:
        # Probes are rare, so older evidence has to give way to them sooner.
        self._acceptance.observe(accepted, verified, memory=8 if self._probing else 100)
        self._probing = False
