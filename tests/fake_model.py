"""A model for the schedulers' property tests. Its next token is a hash of its KV, so a wrong block shows."""

from runtime.engine.sequence import Sequence
from runtime.model.chunk import Draws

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


class FakeCache:
    """A position's KV is every token up to it."""

    def __init__(self, block_size):
        self.block_size, self.slots = block_size, {}

    def slot(self, blocks, position):
        return blocks[position // self.block_size], position % self.block_size

    def run(self, chunk):
        context = ()
        for position in range(chunk.start):
            held = self.slots[self.slot(chunk.blocks, position)]
            assert held[:-1] == context, "the KV belongs to another sequence"
            context = held
        drawn = []
        for position, token in enumerate(chunk.tokens, chunk.start):
            context = self.slots[self.slot(chunk.blocks, position)] = (*context, token)
            drawn.append(next_token(context))
        return Draws(drawn[len(drawn) - chunk.sampled :])
