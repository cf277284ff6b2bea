"""Lookahead admission (Spexis 5.2): delay a request when admitting it now would only lead to evictions."""

import math
from collections import abc
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from runtime.costs import CostModel
from runtime.paged_kv.manager import KVCacheManager
from runtime.sequences.sequence import Sequence

HORIZON = 64  # Memory is predicted for this many ticks.
Floats = NDArray[np.float64]
_TOKENS = np.arange(HORIZON + 1)


@lru_cache(maxsize=256)
def progress(stages: int, theta: float) -> Floats:
    """[tick, k]: the chance that a request has made exactly k tokens after that many ticks.

    A token takes one tick with probability theta, and `stages` ticks otherwise. Algorithm 1 as printed
    leaves out requests that are stalled after a rejection, so its rows sum to less than 1; these sum to 1.
    """
    arrival = np.zeros((HORIZON + 1, HORIZON + 2))  # [tick, k]: the k-th token comes at exactly that tick
    arrival[0, 0] = 1
    for tick in range(1, HORIZON + 1):
        arrival[tick, 1:] = theta * arrival[tick - 1, :-1]
        if tick >= stages:
            arrival[tick, 1:] += (1 - theta) * arrival[tick - stages, :-1]
    at_least = arrival.cumsum(0)
    return at_least[:, :-1] - at_least[:, 1:]


def expected_memory(requests: abc.Sequence[tuple[int, int, int, float]], stages: int, theta: float) -> Floats:
    """The tokens of KV that requests hold after 0 to HORIZON ticks.

    A request is (length, tokens to max_tokens, a predicted bound on its remaining tokens, that prediction's precision).
    """
    table = np.array(requests, dtype=float).reshape(-1, 4)
    length, limit, bound, precision = np.hsplit(table, 4)  # Each column is [request, 1].
    alive = (limit > _TOKENS) * (1 - precision * (bound <= _TOKENS))  # [request, k]
    return progress(stages, theta) @ (alive * (length + _TOKENS)).sum(0)


def gain(interval: float, batch: int, prefill_ratio: float, evictions: int, waited: float, delay: float) -> float:
    """G of section 5.2: throughput when delaying by `delay` ticks, over throughput when admitting now."""
    recomputation = (interval + (evictions + 1) * (prefill_ratio - 1)) / (interval + prefill_ratio - 1)
    return recomputation * (batch + 1 - delay / interval) / (batch + 1 - waited / interval)


class Lookahead:
    """Lookahead holds back only the head of the queue, and never while nothing runs, so no request starves."""

    def __init__(self, stages: int, costs: CostModel) -> None:
        self.stages = stages
        self.costs = costs
        self.theta = 1.0 if stages == 1 else 0.0  # the share of tokens that take one tick; an adapter raises it
        self.delays = 0  # This counts the times that an admission was refused.
        self._interval = float(HORIZON)  # ticks between admissions, in place of the paper's between arrivals
        self._ticks_since_admission = 0

    def tick(self) -> None:
        self._ticks_since_admission += 1

    def admitted(self) -> None:
        if self._ticks_since_admission:
            self._interval += 0.1 * (min(self._ticks_since_admission, 4 * HORIZON) - self._interval)
        self._ticks_since_admission = 0

    def allows(self, candidate: Sequence, new_blocks: int, running: list[Sequence], cache: KVCacheManager) -> bool:
        """Whether to admit `candidate` now, which would take `new_blocks`."""
        size = cache.block_size
        growing_groups = sum(group.holds_kv and group.keeps_all for group in cache.groups)
        if not growing_groups:  # Once its windows are full, a sequence takes no more memory.
            return True
        spare = (cache.num_free - new_blocks) * size // growing_groups
        if not running or spare >= (len(running) + 1) * (HORIZON + size):
            return True

        def growth(sequences: list[Sequence]) -> Floats:
            requests = [(len(each.tokens), each.max_len - each.committed, *each.ends_within) for each in sequences]
            memory = expected_memory(requests, self.stages, round(self.theta, 2))
            return memory - memory[0]

        left = spare - growth(running)  # [tick]: the spare tokens, before the candidate's own growth
        own = growth([candidate])
        overflow = own - left
        if overflow.max() <= 0:
            return True
        # The delay is the fewest ticks after which the candidate would fit for the rest of the horizon.
        delay = next((start for start in range(1, HORIZON) if (own[:-start] <= left[start:]).all()), HORIZON)
        evictions = math.ceil(overflow.max() / len(candidate.tokens))
        waited = evictions * float((overflow > 0).sum())
        prefill_ratio = self.costs.forward(len(running) + len(candidate.tokens)) / self.costs.forward(len(running))
        # G compares the policies over one period, which has to contain the delay and each eviction's wait.
        interval = max(self._interval, delay, waited / evictions)
        evictions = min(evictions, len(running))
        waited = min(waited, evictions * interval)
        delaying_wins = gain(interval, len(running), prefill_ratio, evictions, waited, delay) > 1
        self.delays += delaying_wins
        return not delaying_wins
