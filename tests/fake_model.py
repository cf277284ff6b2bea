"""A model for the schedulers' property tests. Its next token is a hash of its KV, so a wrong block shows."""

from runtime.model.chunk import SampledTokens
from runtime.paged_kv.cells import CellLayout
from runtime.sequences.sequence import Sequence

EOS = 9


def next_token(context):
    value = hash(tuple(context)) % 40
    return EOS if value == 0 else value % 3


def random_sequence(draw):
    prompt = [0, 1, 2, 0, 1, 2, 0, 1][: draw.randint(0, 8)] + draw.choices(range(3), k=draw.randint(1, 10))
    sequence = Sequence(prompt, len(prompt) + draw.randint(1, 16), eos_tokens=[EOS])
    sequence.caller = draw.choice(("large", "large", "other", object()))
    return sequence


def expected_tokens(sequence):
    tokens = sequence.tokens[: sequence.prompt_len]
    while len(tokens) < sequence.max_len and tokens[-1] != EOS:
        tokens.append(next_token(tokens))
    return tokens


def cells_for(seed, monkeypatch):
    """For a third of the seeds, a recurrent model's layout, at a scale that these short sequences reach."""
    monkeypatch.setattr("runtime.paged_kv.recurrent_pool._LEAST_BRANCH", 3)
    monkeypatch.setattr("runtime.sequences.sequence._TURN_OPENING", 1)
    return (CellLayout(6, 2, 3), CellLayout(4, 1, 2))[seed % 2] if seed % 9 < 3 else None


def with_room_for(cells, blocks):
    return blocks + cells.request_blocks * (1 + blocks // 12) if cells else blocks


class FakeCache:
    """A position's KV is every token up to it. With `cells`, so are its log's entry and a cell's state."""

    def __init__(self, block_size, cells=None):
        self.block_size, self.cells, self.slots = block_size, cells, {}

    def slot(self, blocks, position):
        return blocks[position // self.block_size], position % self.block_size

    def copy(self, segments, host, to_host):
        for block, host_block, first, count in segments:
            for offset in range(first, first + count):
                if to_host:
                    host[host_block, offset] = self.slots.get((block, offset))
                else:
                    self.slots[block, offset] = host.get((host_block, offset))

    def _copy_blocks(self, copy):
        for source, destination in zip(copy[: len(copy) // 2], copy[len(copy) // 2 :], strict=True):
            for offset in range(self.block_size):
                self.slots[destination, offset] = self.slots.get((source, offset))

    def _state_slots(self, chunk, position):
        cell = self.cells.cell_of(position, chunk.state.cells)
        return [self.slot(cell, at) for at in range(self.cells.state_blocks * self.block_size)]

    def _log_slot(self, chunk, position):
        log = self.cells.cell_of(position, chunk.state.cells)[self.cells.state_blocks :]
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

    def run(self, chunk):
        context = ()
        for position in range(chunk.start):
            held = self.slots[self.slot(chunk.blocks, position)]
            assert held[:-1] == context, "the KV belongs to another sequence"
            context = held
        if self.cells:
            self._copy_blocks(chunk.state.copied_before)
            self._check_cell(chunk, context)
        drawn = []
        for position, token in enumerate(chunk.tokens, chunk.start):
            context = self.slots[self.slot(chunk.blocks, position)] = (*context, token)
            drawn.append(next_token(context))
            if self.cells:
                self._write_cell(chunk, context)
        if self.cells:
            self._copy_blocks(chunk.state.copied_after)
        return SampledTokens(drawn[len(drawn) - chunk.sampled :])
