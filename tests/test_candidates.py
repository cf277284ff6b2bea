"""Sampling over shards of the vocabulary, against the sampler on whole logits."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from runtime.kernels import kernels_for
from runtime.model.chunk import Chunk
from runtime.model.decoder import Stage
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.sampling.candidates import needs_whole_logits
from runtime.model.sampling.logits import TokenHistory
from runtime.model.sampling.rule import LogitBias, MinTokens, Need, Penalties, SamplingRule
from runtime.model.sampling.sampler import Samples
from runtime.model.sharding import ShardedStage
from tests.support import VOCAB

CPU = torch.device("cpu")


class ThreadShards:
    def __init__(self, rank, barrier, parts):
        self.rank, self.size, self._barrier, self._parts, self.sent_bytes = rank, len(parts), barrier, parts, 0

    def gather(self, tensor):
        self.sent_bytes += tensor.nbytes
        self._parts[self.rank] = tensor.clone()
        self._barrier.wait(20)
        parts = list(self._parts)
        self._barrier.wait(20)
        return parts


@pytest.fixture
def sample(tiny, monkeypatch):
    """Samples from given logits, on that many shards. Returns the tokens, and the bytes that a shard sent."""
    config = load_config(str(tiny))
    parts = config, DummyWeights(config, CPU), kernels_for(CPU), range(config.layers, config.layers)

    def own_columns(stage, logits):
        first = stage.own_tokens.start
        return torch.nn.functional.pad(logits, (0, 8))[:, first : first + stage.config.vocab_size].contiguous()

    monkeypatch.setattr(Stage, "logits", own_columns)

    def run(logits, chunks, count):
        if count == 1:
            return Samples(Stage(*parts), TokenHistory(40, 16, CPU), logits, chunks).send().read(), 0
        shared = threading.Barrier(count), [None] * count
        groups = [ThreadShards(rank, *shared) for rank in range(count)]
        stages = [ShardedStage(*parts, False, group) for group in groups]
        with ThreadPoolExecutor(count) as threads:
            draws = list(
                threads.map(
                    lambda stage: Samples(stage, TokenHistory(40, 16, CPU), logits, chunks).send().read(), stages
                )
            )
        assert all(repr(each) == repr(draws[0]) for each in draws)
        return draws[0], groups[0].sent_bytes

    return run


def random_chunk(draw, block):
    rule = SamplingRule(
        noise_seed=draw.getrandbits(64),
        temperature=draw.choice([0, 0.5, 1, 4]),
        top_k=draw.choice([0, 1, 3, 3, 20, 100]),
        top_p=draw.choice([1, 1, 0.9, 0.3]),
        min_p=draw.choice([0, 0, 0.2]),
        penalties=draw.choice([None, Penalties(2)]),
        min_tokens=MinTokens(endings=draw.sample(range(VOCAB), 100), least=draw.choice([0, 99])),
        logprobs=draw.choice([None] * 7 + [2]),
    )
    return Chunk([0], 9, [block], 1, rule, draw.choices(range(VOCAB), k=9))


@pytest.mark.parametrize("levels", [2, 30, None], ids=["mostly ties", "many ties", "no ties"])
@pytest.mark.parametrize("shards", [2, 4])
def test_the_same_draws_as_from_whole_logits(sample, shards, levels):
    draw, noise = random.Random(shards), torch.Generator().manual_seed(shards)
    for _ in range(40):
        chunks = [random_chunk(draw, block) for block in range(draw.choice([1, 1, 40]))]
        logits = 2 * torch.randn(len(chunks), VOCAB, generator=noise)
        logits = (logits / 8 * levels).round() * 8 / levels if levels else logits
        if len(chunks) > 1:
            logits[0, draw.randrange(VOCAB)], logits[1], logits[2, :200] = torch.nan, -torch.inf, -torch.inf
        assert repr(sample(logits, chunks, shards)[0]) == repr(sample(logits, chunks, 1)[0])


@pytest.mark.parametrize(
    ("fields", "words"),
    [({}, 5), ({"temperature": 1}, 5), ({"temperature": 1, "top_k": 9, "top_p": 0.9}, 21), ({"logprobs": 0}, 129)],
)
def test_what_a_shard_sends_for_a_row(sample, fields, words):
    assert sample(torch.randn(1, VOCAB), [Chunk([0], 0, [], 1, SamplingRule(**fields))], 2)[1] == 4 * words


def test_a_processor_that_needs_a_whole_row_is_not_given_candidates():
    class AcrossTheRow(LogitBias):
        def needs(self, generated):
            return Need.WHOLE_ROW

    assert not needs_whole_logits(SamplingRule(logit_bias=LogitBias([1], [2.0])), VOCAB)
    assert needs_whole_logits(SamplingRule(logit_bias=AcrossTheRow([1], [2.0])), VOCAB)
