"""Penalties, from token ids that stay on the device. The host's work for a step is a few integers a row.

The ids are paged as the KV is, so they need no bookkeeping of their own: a rollback lowers a count, and what was
rejected is overwritten.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.kernels import Kernels, Penalised
from runtime.model.chunk import Chunk
from runtime.model.staging import resolve, upload

Draw = tuple[Chunk, int]  # a row of logits: its chunk, and the position of the token that it draws


class TokenHistory:
    def __init__(self, num_blocks: int, block_size: int, device: torch.device) -> None:
        self._tokens = torch.zeros(num_blocks, block_size, dtype=torch.int32, device=device)

    def record(self, chunks: Sequence[Chunk], unread: Tensor | None) -> None:
        """Takes the history and the tokens of each chunk that is about to draw with a penalty."""
        slots = array("i")
        tokens = array("i")
        size = self._tokens.shape[1]
        for chunk in chunks:
            if chunk.sampled and chunk.rule.penalised:
                blocks = chunk.blocks
                positions = range(chunk.start - len(chunk.history), chunk.end)
                slots.extend([blocks[position // size] * size + position % size for position in positions])
                tokens.extend(chunk.history)
                tokens.extend(chunk.tokens)
        if slots:
            where, what = upload(slots + tokens, self._tokens.device).chunk(2)
            self._tokens.view(-1).index_put_((where,), resolve(what, unread))

    def penalise(self, kernels: Kernels, logits: Tensor, draws: Sequence[Draw]) -> None:
        """The row for position p sees exactly the tokens before p."""
        rows = array("i")
        strengths = array("f")
        tables = array("i")
        previous, table_start, seen = None, 0, 0
        for row, (chunk, position) in enumerate(draws):
            rule = chunk.rule
            if not rule.penalised:
                continue
            if chunk is not previous:
                previous, table_start = chunk, len(tables)
                tables.extend(chunk.blocks)
            rows.extend((row, table_start, position, rule.prompt_len))
            strengths.extend((rule.repetition_penalty, rule.presence_penalty, rule.frequency_penalty))
            seen += position
        if rows:
            integers = upload(rows + tables, logits.device)
            by_row = integers[: len(rows)].view(-1, 4)
            on_device = upload(strengths, logits.device).view(-1, 3)
            kernels.penalise(logits, Penalised(by_row, on_device, integers[len(rows) :], self._tokens, seen))
