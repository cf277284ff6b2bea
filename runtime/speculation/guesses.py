"""Drafting ahead: which outcomes of a verification to prepare drafts for, and how often one of them comes true.

An outcome is how many drafts were accepted, and the token that the target added. The drafter shares the target's noise,
so that token is usually among its own runners-up at that position.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise

from runtime.speculation.depth import tokens_per_round

# After a wrong draft, the target's token is each runner-up with these chances, as the bundled draft record has them.
_RUNNERS_UP = 0.386, 0.152, 0.081, 0.048, 0.037, 0.026, 0.022, 0.019
GUESS_COUNTS = 2, 4, 6, 8, 12, 16, 24, 32  # `auto` chooses a request's number of guesses among these.
MOST_BRANCHES = 256  # A draft worker's forward has at most this many branches.


def _outcomes(chances: Sequence[float], acceptance: float) -> list[tuple[float, int]]:
    """Each outcome's chance and its number of accepted drafts."""
    reached = [1.0, *chances]
    outcomes = [
        ((here - further) * runner_up, accepted)
        for accepted, (here, further) in enumerate(pairwise(reached))
        for runner_up in _RUNNERS_UP
    ]
    # After the last draft, the drafter's own first choice has not been ruled out.
    after_all = [acceptance, *((1 - acceptance) * runner_up for runner_up in _RUNNERS_UP[:-1])]
    outcomes += [(reached[-1] * chance, len(chances)) for chance in after_all]
    return outcomes


def share_guesses(chances: Sequence[Sequence[float]], acceptance: float, guesses: int) -> list[list[int]]:
    """For each sequence, how many tokens to guess after 0, 1, ... accepted drafts. `guesses` is for them all.

    Each sequence's `chances` are as `Sequence.chances` gives them, so sure drafts leave their guesses to unsure ones.
    """
    outcomes = [(*outcome, index) for index, own in enumerate(chances) for outcome in _outcomes(own, acceptance)]
    counts = [[0] * (len(own) + 1) for own in chances]
    for _, accepted, index in sorted(outcomes, reverse=True)[:guesses]:
        counts[index][accepted] += 1
    return counts


@functools.lru_cache(maxsize=4096)
def hit_chance(acceptance: float, depth: int, guesses: int) -> float:
    """The chance that a round of `depth` drafts ends in a guessed outcome, if no draft is surer than another."""
    chances = [acceptance**drafts for drafts in range(1, depth + 1)]
    return sum(chance for chance, _ in sorted(_outcomes(chances, acceptance), reverse=True)[:guesses])


def share_with_drafts(acceptance: float, depth: int, guesses: int) -> float:
    """The share of the rounds that follow a hit. The round after a miss has no drafts, and so is easier to guess."""
    recovers = hit_chance(acceptance, 0, guesses)
    return recovers / (recovers + 1 - hit_chance(acceptance, depth, guesses))


def tokens_per_round_ahead(acceptance: float, depth: int, guesses: int) -> float:
    return 1 + share_with_drafts(acceptance, depth, guesses) * (tokens_per_round(acceptance, depth) - 1)
