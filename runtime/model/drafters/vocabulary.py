"""A drafter's head, cut down to the tokens that it is likely to need.

It begins with the lowest ids: a tokenizer learns its commonest tokens first. Each token that the drafter reads then
takes the place of the one that has gone unread for longest.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor

from runtime.model.decoder import Stage
from runtime.model.staging import upload


class DraftVocabulary:
    def __init__(self, stage: Stage, size: int, drawable: range) -> None:
        """Replaces the head of `stage`, whose outputs are the tokens `drawable`. It changes in place, under graphs."""
        assert stage.head is not None and size < len(drawable)
        self._kernels, self._whole_head, self._drawable = stage.kernels, stage.head, drawable
        self._head = stage.head = stage.kernels.first_outputs(stage.head, size).mapped(Tensor.clone)
        self._outputs = stage.head_tokens = torch.arange(size, device=stage.device)
        self._places = OrderedDict((drawable[place], place) for place in reversed(range(size)))  # the next to go first
        self._endings = stage.config.eos_token_ids  # which no drafter reads
        self.cover(())

    def cover(self, tokens: Iterable[int]) -> None:
        places, outputs_by_place = self._places, {}
        for token in (*tokens, *self._endings):
            if token in places:
                places.move_to_end(token)
            elif token in self._drawable:
                places[token] = place = places.popitem(last=False)[1]
                outputs_by_place[place] = token - self._drawable.start
        if outputs_by_place:
            changes = array("q", [*outputs_by_place, *outputs_by_place.values()])
            changed, outputs = upload(changes, self._outputs.device).chunk(2)
            self._kernels.copy_outputs(self._whole_head, outputs, self._head, changed)
            self._outputs[changed] = outputs

    def refresh(self) -> None:
        """For when the whole head has new values."""
        places = torch.arange(len(self._outputs), device=self._outputs.device)
        self._kernels.copy_outputs(self._whole_head, self._outputs, self._head, places)


def draft_vocabulary_for(stage: Stage, size: int, drawable: range) -> DraftVocabulary | None:
    """None where it would be the whole head."""
    return DraftVocabulary(stage, size, drawable) if size < len(drawable) else None
