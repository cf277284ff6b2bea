"""A model for the schedulers' property tests. Its next token is a hash of its KV, so a wrong block shows."""

from runtime.model.chunk import SampledTokens
from runtime.paged_kv.groups import CacheGroup, PrivateGroup, SlidingWindow
from runtime.paged_kv.manager import CacheGroups
from runtime.paged_kv.recurrent import CellLayout, RecurrentState
from runtime.sequences.sequence import Sequence

EOS = 9


def next_token(context):
    value = hash(tuple(context)) % 40
    return EOS if value == 0 else value % 3


def random_sequence(draw, groups=None):
    """If `groups` have windows, it is long enough to outgrow them."""
    scale = 3 if groups and groups.have_windows else 1
    prompt = [0, 1, 2, 0, 1, 2, 0, 1][: draw.randint(0, 8)] + draw.choices(range(3), k=draw.randint(1, 10 * scale))
    sequence = Sequence(prompt, len(prompt) + draw.randint(1, 16 * scale), eos_tokens=[EOS])
    sequence.caller = draw.choice(("large", "large", "other", object()))
    sequence.priority = draw.choice((0, 0, 0, -1, 1))
    return sequence


def random_sequences(draw, groups, count):
    """Some of them go on from one that is later in the list, as a conversation's turns do, or from part of it."""
    sequences = [random_sequence(draw, groups) for _ in range(count)]
    longest = 72 if groups.have_windows else 30
    for index in reversed(range(count - 1)):
        history = expected_tokens(draw.choice(sequences[index + 1 :]))
        if draw.random() < 0.5 and len(history) < longest:
            prompt = [*history[: draw.choice((longest, draw.randint(1, longest)))], draw.randrange(3)]
            sequences[index] = Sequence(prompt, len(prompt) + draw.randint(1, 4), eos_tokens=[EOS])
    return sequences


def expected_tokens(sequence):
    tokens = sequence.tokens[: sequence.prompt_len]
    while len(tokens) < sequence.max_len and (tokens[-1] != EOS or len(tokens) == sequence.prompt_len):
        tokens.append(next_token(tokens))
    return tokens


class Window(SlidingWindow):
    def __init__(self, block_size, index, window):
        super().__init__(block_size, index, window)
        self.window = window


def only_attention(block_size):
    return CacheGroups(CacheGroup(block_size))


def groups_for(seed, monkeypatch, size=3):
    """By the seed: a recurrent model's, one with windows, or a plain one, at a scale that short sequences reach."""
    monkeypatch.setattr("runtime.paged_kv.recurrent._LEAST_BRANCH", 3)
    monkeypatch.setattr("runtime.paged_kv.groups._LOOKAHEAD_POSITIONS", 5)
    monkeypatch.setattr("runtime.sequences.sequence.TURN_OPENING", 1)
    monkeypatch.setattr("runtime.pool.transfers.TURN_OPENING", 1)
    if seed % 9 < 3:
        cells = (CellLayout(6, 2, 3), CellLayout(4, 1, 2))[seed % 2]
        return CacheGroups(CacheGroup(size), RecurrentState(size, 1, cells))
    if seed % 9 < 5:
        return CacheGroups(PrivateGroup(64), Window(size, 1, 2 + seed % 7))
    if seed % 9 < 6:
        return CacheGroups(CacheGroup(size), Window(size, 1, 5), Window(size, 2, 2 + seed % 7))
    return only_attention(size)


def with_room_for(groups, blocks):
    """From 12 `blocks` up, a lone `random_sequence` fits. With only windows, its KV is more than the pool's size."""
    if groups.have_windows:
        return groups.device_blocks(90) + blocks - 12
    return blocks + sum(group.device_blocks(1) for group in groups[1:]) * (1 + blocks // 12)


class FakeCache:
    """A position's KV is every token up to it, and its group. So are a recurrent log's entry and a cell's state."""

    def __init__(self, groups):
        self.groups, self.block_size, self.slots = groups, groups.block_size, {}
        self.cells = getattr(groups[-1], "cells", None)

    def slot(self, blocks, position):
        return blocks[position // self.block_size], position % self.block_size

    def copy(self, segments, host, to_host):
        for block, host_block, first, count in segments:
            for offset in range(first, first + count):
                if to_host:
                    host[host_block, offset] = self.slots.get((block, offset))
                else:
                    self.slots[block, offset] = host.get((host_block, offset))

    def copy_blocks(self, copy):
        for source, destination in zip(copy[: len(copy) // 2], copy[len(copy) // 2 :], strict=True):
            for offset in range(self.block_size):
                self.slots[destination, offset] = self.slots.get((source, offset))

    def _state_slots(self, chunk, position):
        cell = self.cells.cell_of(position, chunk.other_groups[-1].blocks)
        return [self.slot(cell, at) for at in range(self.cells.state_blocks * self.block_size)]

    def _log_slot(self, chunk, position):
        log = self.cells.cell_of(position, chunk.other_groups[-1].blocks)[self.cells.state_blocks :]
        return self.slot(log, position % self.cells.positions * len(log) * self.block_size // self.cells.positions)

    def _check_cell(self, chunk, context):
        origin = self.cells.start_of(chunk.start)
        if origin:
            assert all(self.slots[slot] == ("state", context[:origin]) for slot in self._state_slots(chunk, origin))
        for position in range(origin, chunk.start):
            assert self.slots[self._log_slot(chunk, position)] == ("log", context[: position + 1])

    def _write_cell(self, chunk, context):
        self.slots[self._log_slot(chunk, len(context) - 1)] = "log", context
        if len(context) % self.cells.positions == 0:
            self.slots |= dict.fromkeys(self._state_slots(chunk, len(context)), ("state", context))

    def _kv_tables(self, chunk):
        """For each group with KV: its number, its blocks by index, and the first position that the chunk reads."""
        tables = [(chunk.blocks, 0), *((table.blocks, table.first) for table in chunk.other_groups)]
        for number, (group, (blocks, first)) in enumerate(zip(self.groups, tables, strict=True)):
            if group.holds_kv:
                oldest = max(0, chunk.start + 1 - getattr(group, "window", chunk.start + 1))
                yield number, dict(enumerate(blocks, first)), oldest

    def run(self, chunk):
        tables, context = list(self._kv_tables(chunk)), ()
        if chunk.start:
            _, context = self.slots[self.slot(tables[0][1], chunk.start - 1)]
        assert len(context) == chunk.start
        for number, blocks, oldest in tables:
            for position in range(oldest, chunk.start):
                held = self.slots[self.slot(blocks, position)]
                assert held == (number, context[: position + 1]), "the KV belongs to another sequence"
        if self.cells:
            self.copy_blocks(chunk.other_groups[-1].copied_before)
            self._check_cell(chunk, context)
        drawn = []
        for position, token in enumerate(chunk.tokens, chunk.start):
            context = (*context, token)
            for number, blocks, _ in tables:
                self.slots[self.slot(blocks, position)] = number, context
            drawn.append(next_token(context))
            if self.cells:
                self._write_cell(chunk, context)
        if self.cells:
            self.copy_blocks(chunk.other_groups[-1].copied_after)
        return SampledTokens(drawn[len(drawn) - chunk.sampled :])
