"""A batch's masks. They are made once its forward has been submitted, and reach the device in time for sampling."""

from collections import abc
from collections.abc import Iterable

from runtime.engine.scheduling.scheduler import Work
from runtime.executor.commands import MasksFor
from runtime.model.chunk import Masks
from runtime.sequences.sequence import Sequence

_STEPS_LOST_BY_WAITING = 1 / 8  # This is about the host's share of a step on a GPU.


def needs_masks(work: Iterable[Work]) -> bool:
    return any(sequence.constraint and chunk.sampled for sequence, _, chunk in work)


def masks_for(ticket: int, work: Iterable[Work]) -> MasksFor:
    """The masks of a run's samples. Equal masks, as within any JSON string, are sent once."""
    chosen: list[int] = []  # Each sample has the index of its mask, or -1 if it has none.
    distinct: dict[bytes, int] = {}
    for sequence, epoch, chunk in work:
        if sequence.constraint is None or epoch != sequence.epoch:
            chosen += [-1] * chunk.sampled
            continue
        chosen += [distinct.setdefault(mask, len(distinct)) for mask in sequence.masks(chunk)]
    return MasksFor(ticket, Masks(chosen, list(distinct)))


def forced_tokens_pay(sampling: abc.Sequence[Sequence]) -> bool:
    """Whether to wait for these sequences' tokens, in place of planning ahead, so that forced tokens can be drafts.

    Each sequence's first forced token gains nothing, since it is the one that is being sampled.
    """
    gained = sum(len(each.forced_from(each.committed)[1:]) for each in sampling if each.constraint)
    return gained > _STEPS_LOST_BY_WAITING * len(sampling)
