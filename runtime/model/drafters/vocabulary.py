"""A drafter's head, cut down to the tokens that it is likely to need.

The vocabulary begins with the lowest ids, since a tokenizer learns its commonest tokens first. It is then an LRU cache:
each token that the drafter reads replaces the one that has gone unread for longest.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor

from runtime.model.decoder import Stage
from runtime.model.staging import upload


class DraftVocabulary:
    def __init__(self, stage: Stage, size: int, allowed: range) -> None:
        """Gives `stage` a head of `size` of the `allowed` tokens. That head changes in place, so graphs stay valid."""
        assert stage.head is not None and size < len(allowed)
        self._kernels = stage.kernels
        self._whole_head = stage.head
        self._allowed = allowed
        self._head = stage.head = stage.kernels.first_outputs(stage.head, size).mapped(Tensor.clone)
        # `_outputs` says which output of the whole head each row of the small head is.
        self._outputs = stage.head_tokens = torch.arange(size, device=stage.device)
        # `_places` has each token's row in the head, with the next to be evicted first.
        self._places = OrderedDict((allowed[place], place) for place in reversed(range(size)))
        self._endings = stage.config.eos_token_ids  # No drafter ever reads an end token, so `cover` keeps them in.
        self.cover(())

    def cover(self, tokens: Iterable[int]) -> None:
        """Brings `tokens` into the head, and marks them as the most recently read."""
        places = self._places
        outputs_by_place = {}
        for token in (*tokens, *self._endings):
            if token in places:
                places.move_to_end(token)
            elif token in self._allowed:
                _, place = places.popitem(last=False)
                places[token] = place
                outputs_by_place[place] = token - self._allowed.start
        if outputs_by_place:
            changes = array("q", [*outputs_by_place, *outputs_by_place.values()])
            changed, outputs = upload(changes, self._outputs.device).chunk(2)
            self._kernels.copy_outputs(self._whole_head, outputs, self._head, changed)
            self._outputs[changed] = outputs

    def refresh(self) -> None:
        """Copies every row again, after a weight update has changed the whole head."""
        places = torch.arange(len(self._outputs), device=self._outputs.device)
        self._kernels.copy_outputs(self._whole_head, self._outputs, self._head, places)


def draft_vocabulary_for(stage: Stage, size: int, allowed: range) -> DraftVocabulary | None:
    """Cuts the stage's head down to `size` tokens, or gives None if that would leave it whole."""
    return DraftVocabulary(stage, size, allowed) if size < len(allowed) else None
