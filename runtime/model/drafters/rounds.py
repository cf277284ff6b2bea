"""Whole rounds: drafting, verification and the count of what was accepted, as one graph for each batch and depth.

A round finds its positions, slots and noise on the device. So it can be queued before the last one has been read.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.model.chunk import Proposal, RoundResult, RoundRow
from runtime.model.config import ModelConfig
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.graphs import Recorder, Replay, token_counts
from runtime.model.runner import Runner
from runtime.model.sampling.rule import SamplingRule
from runtime.model.sampling.sampler import LOGIT_ROWS, SETTINGS_WORDS, noise_keys, settings_of
from runtime.model.staging import Download, on_host
from runtime.paged_kv.groups import GroupBlocks

MOST_SEQUENCES = 32  # A round with more takes so long that the host's share of it does not show.
_SCALARS = struct.Struct("=3if")  # length, earlier_row, is_live, overrules_below


class _Rows(NamedTuple):
    """The fields of `RoundRow` as int32 tensors on the device, with a row for each sequence."""

    settings: Tensor  # the settings of `Kernels.sample`, with the seed in place of the noise key
    length: Tensor
    earlier_row: Tensor
    is_live: Tensor  # 0 for padding
    overrules_below: Tensor  # float32
    recent: Tensor
    hints: Tensor
    table_starts: Tensor  # [sequences, the target's cache groups]
    draft_table_starts: Tensor


class _Tables:
    """One cache's block tables on the device. It makes batches in which all sequences have equally many rows."""

    def __init__(
        self, block_ids: Tensor, starts: Tensor, is_live: Tensor, block_sizes: Sequence[int], arange: Tensor
    ) -> None:
        self._block_ids = block_ids
        self._starts = [each.contiguous() for each in starts.unbind(1)]
        self._block_sizes = block_sizes
        self._is_live = is_live
        self._is_padding = is_live[:, None] == 0
        self._arange = arange
        self._live_before = torch.cat([arange[:1], is_live.cumsum(0, dtype=torch.int32)])

    def _slots(self, positions: Tensor, starts: Tensor, size: int) -> Tensor:
        if not size:  # The group holds a state, and nothing reads its slots.
            return positions
        blocks = self._block_ids[starts[:, None] + positions // size]
        return (blocks * size + positions % size).masked_fill_(self._is_padding, -1)

    def batches(self, start: Tensor, count: int) -> list[Batch]:
        """Each cache group's batch for `count` positions of every sequence, from its `start`."""
        positions = start[:, None] + self._arange[:count]
        by_request = self._live_before * count, (start + count) * self._is_live
        batches = []
        for group, (starts, size) in enumerate(zip(self._starts, self._block_sizes, strict=True)):
            slots = self._slots(positions, starts, size).flatten()
            batches.append(Batch(positions.flatten(), slots, *by_request, starts, self._block_ids, count, group=group))
        return batches


class Rounds:
    """The graphs of whole rounds, and their static buffers. Call its methods inside `computing_on(target.device)`."""

    def __init__(self, target: Runner, drafter: DraftModel, draft: ModelConfig, max_depth: int) -> None:
        self._target = target
        self._drafter = drafter
        self._lead = draft.lead
        self._drafts_a_block = draft.draft_block > 0
        self._reading = draft.usual_reading(max_depth)
        self._highest_token = draft.vocab_size - 1  # A target may have more tokens than its drafter can read.
        self._most_gained = max_depth + 1  # the most tokens that a round adds to a sequence
        self._most_hints = self._most_gained + max_depth  # Hints cover an unread round's gain, and then the drafts.
        self._group_counts = len(target.groups), len(drafter.runner.groups)
        self._row_parts = [SETTINGS_WORDS, _SCALARS.size // 4, self._reading, self._most_hints, *self._group_counts]
        self._row_words = sum(self._row_parts)
        zeros = partial(torch.zeros, dtype=torch.int32, device=target.device)
        self._tables_at = MOST_SEQUENCES * self._row_words
        groups = [*target.groups, *drafter.runner.groups]
        table_words = MOST_SEQUENCES * sum(group.table_width(draft.context, 4 * self._most_gained) for group in groups)
        self._packed = zeros(self._tables_at + table_words)  # the rows, and from `_tables_at` on their block tables
        self._results = zeros(MOST_SEQUENCES * _result_words(max_depth))
        # These two keep what each sequence gained in the last round. Row -1 stays zero, for those that were not in it.
        self._sampled = zeros(MOST_SEQUENCES + 1, self._most_gained)
        self._gained = zeros(MOST_SEQUENCES + 1)
        most_rows = max(self._most_gained, self._reading, draft.draft_block)  # one sequence's rows, in any forward
        self._arange = torch.arange(most_rows, dtype=torch.int32, device=target.device)
        self._graphs: dict[int, list[tuple[int, Replay]]] = {}  # by depth: each graph's sequences, in rising order

    def capture(self, max_sequences: int, max_tokens: int, depths: Iterable[int], record: Recorder) -> None:
        """Captures the largest graph first, so that the others fit in the memory that it leaves in their pool."""
        self._load([], MOST_SEQUENCES)
        for depth in sorted(depths, reverse=True):
            rows_each = max(depth + 1, self._reading)
            most = min(max_sequences, MOST_SEQUENCES, min(max_tokens, LOGIT_ROWS) // rows_each)
            counts = reversed(token_counts(most) if most else [])
            self._graphs[depth] = [(count, record(partial(self._run, count, depth))) for count in counts][::-1]

    @property
    def most_sequences(self) -> list[int]:
        """The most sequences that a round can have, at each depth from 0."""
        by_depth = (self._graphs.get(depth) for depth in range(self._most_gained))
        return [graphs[-1][0] if graphs else 0 for graphs in by_depth]

    def launch(self, rows: Sequence[RoundRow], depth: int) -> Callable[[], list[RoundResult]]:
        """Replays a round's graph, and returns a function that waits for its results."""
        count, replay = next(graph for graph in self._graphs[depth] if graph[0] >= len(rows))
        self._drafter.cover(token for row in rows for token in row.recent)
        self._load(rows, count)
        with self._target.stage.kernels.computing():
            replay()
        download = Download(self._results[: len(rows) * _result_words(depth)].clone())
        return lambda: _read(download.wait().view(len(rows), -1), depth)

    def _load(self, rows: Sequence[RoundRow], count: int) -> None:
        """Uploads the rows, padded to `count`, and their block tables, in one copy."""
        padding = RoundRow(self._lead + self._reading, [0] * self._reading, -1, (), (), SamplingRule())
        words = array("i")
        tables = array("i")
        for row in (*rows, *[padding] * (count - len(rows))):
            is_live = row is not padding
            words.frombytes(settings_of(row.rule, row.rule.noise_seed))
            words.frombytes(_SCALARS.pack(row.length, row.earlier_row, is_live, row.overrules_below))
            hint_padding = [0] * (self._most_hints - len(row.hints))
            words.extend((*row.recent, *row.hints, *hint_padding))
            if is_live:
                words.extend(_add_tables(tables, row.blocks, row.other_groups))
                words.extend(_add_tables(tables, row.draft_blocks, row.draft_other_groups))
            else:
                words.extend([0] * sum(self._group_counts))
        words.frombytes(bytes(4 * (self._tables_at - len(words))))
        packed = on_host(words + tables, self._packed.device)
        self._packed[: len(packed)].copy_(packed, non_blocking=True)

    def _rows(self, count: int) -> _Rows:
        """Views of what `_load` uploaded."""
        words = self._packed[: count * self._row_words].view(count, -1)
        settings, scalars, recent, hints, *starts = words.split(self._row_parts, 1)
        length, earlier_row, is_live, bits = scalars.unbind(1)
        return _Rows(settings, length, earlier_row, is_live, bits.view(torch.float32), recent, hints, *starts)

    def _caught_up(self, rows: _Rows, depth: int) -> _Rows:
        """The rows after the tokens that the last round gained, with only the hints for this round's drafts."""
        sampled = self._sampled[rows.earlier_row]
        gained = self._gained[rows.earlier_row][:, None]
        shifted = (gained + self._arange).long()
        recent = torch.cat([rows.recent, sampled], dim=1).gather(1, shifted[:, : self._reading])
        is_gained = self._arange[: self._most_gained] < gained
        hints_failed = (is_gained & (sampled != rows.hints[:, : self._most_gained])).any(1)
        return rows._replace(
            length=rows.length + gained[:, 0],
            recent=recent,
            hints=rows.hints.gather(1, shifted[:, :depth]),
            overrules_below=rows.overrules_below * ~hints_failed,
        )

    def _settings(self, rows: _Rows, positions: int) -> Tensor:
        """The sampler's settings, [positions, sequences, 6]. A draft shares the noise of the token that it guesses."""
        seeds = rows.settings[:, :2].flatten().clone().view(torch.int64)
        keys = noise_keys(seeds, (self._arange[:positions, None] + rows.length).long())
        key_words = keys.view(torch.int32).unflatten(1, (-1, 2))
        return torch.cat([key_words, rows.settings[:, 2:].expand(positions, -1, -1)], dim=2)

    def _tables(self, runner: Runner, starts: Tensor, is_live: Tensor) -> _Tables:
        return _Tables(self._packed[self._tables_at :], starts, is_live, runner.block_sizes, self._arange)

    def _draft(self, rows: _Rows, settings: Tensor, target_tables: _Tables) -> tuple[list[Tensor], ...]:
        """Returns the drafter's tokens, their probabilities' bits, and the drafts to verify, each as its columns."""
        runner = self._drafter.runner
        tables = self._tables(runner, rows.draft_table_starts, rows.is_live)
        length = rows.length - self._lead
        recent = rows.recent.clamp(max=self._highest_token)
        hidden = self._drafter.start_round(recent, length - self._reading, tables.batches, target_tables.batches)
        if self._drafts_a_block:
            return self._sample_block(hidden, rows, settings)
        hidden = hidden[:, 0].contiguous()
        own_tokens = []
        probabilities = []
        drafts: list[Tensor] = []
        overrules_below = rows.overrules_below
        for step, hint in enumerate(rows.hints.unbind(1)):
            if drafts:
                batches = tables.batches(length + (step - 1), 1)
                hidden = self._drafter.continue_round(drafts[-1].clamp(max=self._highest_token), batches, hidden)
            token, probability = runner.stage.sample_drafts(runner.stage.logits(hidden), settings[step])
            own_tokens.append(token)
            probabilities.append(probability.view(torch.int32))
            drafts.append(hint.where(probability < overrules_below, token))
            overrules_below = overrules_below * (drafts[-1] == hint)  # Hints end where a draft departs from them.
        return own_tokens, probabilities, drafts

    def _sample_block(self, hidden: Tensor, rows: _Rows, settings: Tensor) -> tuple[list[Tensor], ...]:
        """As `_draft`, for a drafter whose one forward has a row for every draft."""
        stage = self._drafter.runner.stage
        count, depth = rows.hints.shape
        logits = stage.logits(hidden[:, :depth].flatten(0, 1).contiguous())
        by_sequence = settings[:depth].transpose(0, 1).flatten(0, 1).contiguous()
        tokens, probabilities = (each.view(count, depth) for each in stage.sample_drafts(logits, by_sequence))
        takes_hint = (probabilities < rows.overrules_below[:, None]) | (tokens == rows.hints)
        drafts = rows.hints.where(takes_hint.cumprod(1) > 0, tokens)
        return tuple(list(each.unbind(1)) for each in (tokens, probabilities.view(torch.int32), drafts))

    def _run(self, count: int, depth: int) -> None:
        """One whole round for `count` sequences, which is what a graph captures."""
        rows = self._caught_up(self._rows(count), depth)
        stage = self._target.stage
        settings = self._settings(rows, depth + 1)
        tables = self._tables(self._target, rows.table_starts, rows.is_live)
        own_tokens, probabilities, drafts = self._draft(rows, settings, tables)

        inputs = torch.stack([rows.recent[:, -1], *drafts], dim=1)
        hidden = self._target.forward_on_device(inputs.flatten(), tables.batches(rows.length - 1, depth + 1))
        by_sequence = settings.transpose(0, 1).contiguous().flatten(0, 1)
        sampled = stage.sample(stage.logits(hidden), by_sequence, ()).view(count, depth + 1)

        accepted = (sampled[:, :-1] == inputs[:, 1:]).cumprod(1).sum(1)
        self._gained[:count] = accepted + 1
        self._sampled[:count, : depth + 1] = sampled.clamp(min=0)  # What follows NO_TOKEN is never used.
        results = torch.cat([torch.stack([*own_tokens, *probabilities, *drafts], dim=1), sampled], dim=1)
        self._results[: results.numel()] = results.flatten()


def _add_tables(tables: "array[int]", blocks: Sequence[int], other_groups: Sequence[GroupBlocks]) -> list[int]:
    """Appends a sequence's block tables, and returns each group's entry for `Batch.table_starts`."""
    starts = [len(tables)]
    tables.extend(blocks)
    for group in other_groups:
        starts.append(len(tables) - group.first)
        tables.extend(group.blocks)
    return starts


def _result_words(depth: int) -> int:
    """A sequence's results are the drafter's tokens, their probabilities, the drafts, and the target's tokens."""
    return 3 * depth + (depth + 1)


def _read(results: Tensor, depth: int) -> list[RoundResult]:
    own_tokens, probabilities, drafts, sampled = results.split([depth, depth, depth, depth + 1], dim=1)
    own_drafts = map(Proposal, own_tokens.tolist(), probabilities.view(torch.float32).tolist())
    return list(map(RoundResult, own_drafts, drafts.tolist(), sampled.tolist()))
