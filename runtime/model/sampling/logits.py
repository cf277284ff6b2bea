"""Applies the logits processors on the device, with one launch for each kind of edit however many rows have it."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Penalised
from runtime.model.chunk import Chunk
from runtime.model.staging import resolve, upload
from runtime.paged_kv.block_pool import slots_of

Row = tuple[Chunk, int]  # a row of logits: its chunk, and the position of the token that is sampled from it


class TokenHistory:
    """Sequences' token ids on the device, for penalties. A step then costs the host a few integers a row.

    The ids are paged by the first cache group's tables, so they need no bookkeeping of their own: a rollback lowers a
    count, and what was rejected is overwritten.
    """

    def __init__(self, num_blocks: int, block_size: int, device: torch.device) -> None:
        self.tokens = torch.empty(num_blocks, block_size, dtype=torch.int32, device=device)

    def record(self, chunks: Sequence[Chunk], last_samples: Tensor | None) -> None:
        """Stores the history and the tokens of each chunk whose rule is about to read them."""
        slots = array("i")
        tokens = array("i")
        size = self.tokens.shape[1]
        for chunk in chunks:
            if chunk.sampled and chunk.rule.reads_token_ids:
                slots.extend(slots_of(chunk.blocks, size, chunk.start - len(chunk.history), chunk.end))
                tokens.extend(chunk.history)
                tokens.extend(chunk.tokens)
        if slots:
            device_slots, device_tokens = upload(slots + tokens, self.tokens.device).chunk(2)
            self.tokens.view(-1).index_put_((device_slots,), resolve(device_tokens, last_samples))


class LogitsEdits:
    """Gathers what the processors ask for. Tokens beyond a draft model's shorter vocabulary are passed over."""

    def __init__(self, rows: Sequence[Row], vocab_size: int) -> None:
        self._rows = rows
        self._vocab_size = vocab_size
        self._added_at = array("q")  # indices into the flattened logits
        self._added = array("f")
        self._forbidden_at = array("q")
        self._penalised = array("i")  # four integers a row, as in `Penalised.rows`
        self._strengths = array("f")
        self._tables = array("i")
        self._last_chunk: Chunk | None = None  # the chunk whose block table was last added to `_tables`

    def add(self, row: int, tokens: Sequence[int], values: Sequence[float]) -> None:
        for token, value in zip(tokens, values, strict=True):
            if token < self._vocab_size:
                self._added_at.append(row * self._vocab_size + token)
                self._added.append(value)

    def forbid(self, row: int, tokens: Sequence[int]) -> None:
        self._forbidden_at.extend(row * self._vocab_size + token for token in tokens if token < self._vocab_size)

    def penalise(self, row: int, repetition: float, presence: float, frequency: float) -> None:
        """Penalises a row for exactly the tokens before its position."""
        chunk, position = self._rows[row]
        if chunk is not self._last_chunk:
            self._last_chunk = chunk
            self._tables.extend(chunk.blocks)
        self._penalised.extend((row, len(self._tables) - len(chunk.blocks), position, chunk.rule.prompt_len))
        self._strengths.extend((repetition, presence, frequency))

    def apply(self, logits: Tensor, kernels: Kernels, history: TokenHistory) -> None:
        """Makes the edits in vLLM's order: biases, penalties, and then what is forbidden."""
        device = logits.device
        if self._added:
            logits.view(-1).index_add_(0, upload(self._added_at, device), upload(self._added, device))
        if self._penalised:
            sizes = len(self._penalised), len(self._tables)
            rows, tables = upload(self._penalised + self._tables, device).split(sizes)
            strengths = upload(self._strengths, device).view(-1, 3)
            seen = sum(self._penalised[2::4])  # A row's position is the number of tokens that it has seen.
            kernels.penalise(logits, Penalised(rows.view(-1, 4), strengths, tables, history.tokens, seen))
        if self._forbidden_at:
            logits.view(-1).index_fill_(0, upload(self._forbidden_at, device), -torch.inf)
