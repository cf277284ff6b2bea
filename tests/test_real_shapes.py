"""16-bit decoding at a real model's shape, as the engine runs it, against the reference kernels in float32.

On a GPU: two bfloat16 layers of Qwen3-8B, with graphs. With none: its heads, but narrow, and in float16, because
Triton's interpreter truncates to bfloat16 where a GPU rounds.
"""

from dataclasses import replace

import pytest
import torch

from runtime.kernels import kernels_for
from runtime.kernels.triton import paged_attention as attention
from runtime.model.chunk import Chunk
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner, computing_on
from tests.support import ROOT

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = "bfloat16" if ON_GPU else "float16"
NARROW = {"hidden_size": 64, "intermediate_size": 96, "heads": 4, "kv_heads": 1, "vocab_size": 300}
# Each is one forward: the new tokens of each request. Between them they reach every shape of matmul and attention.
FORWARDS = [[20, 3], [1], [1, 1], [5, 5]]
if ON_GPU:
    FORWARDS += [
        [1, 18],
        [1500, 700] + [40] * 38,
        [1] * 3,
        [1] * 16,
        [1] * 24,
        [1] * 40,
        [5],
        [5] * 8,
        [5] * 40,
        [1],
        [16, 9],
    ]


class LivelyWeights(DummyWeights):
    """Sharp attention and uneven gains, so that a wrong key or gain shows. The values are bfloat16's."""

    def __init__(self, config, dtype):
        super().__init__(config, DEVICE)
        self._wanted = dtype

    def read(self, name, shape, part=None):
        if "norm" not in name:
            return super().read(name, shape).to(self._wanted)
        gains = torch.rand(shape, generator=torch.Generator().manual_seed(len(name))) + 0.75
        return gains.bfloat16().to(DEVICE, self._wanted)


def runner_on(kernels, dtype):
    config = load_config(str(ROOT / "bench/models/qwen3-8b"), "bfloat16", 2048)
    config = replace(config, kinds=config.kinds[:2], **({} if ON_GPU else NARROW))
    weights, config = LivelyWeights(config, getattr(torch, dtype)), replace(config, dtype_name=dtype)
    cache = KVCache.allocate(CacheLayout(config, 16), 2048 * max(map(len, FORWARDS)), DEVICE)
    cache.blocks.fill_(torch.nan)
    return Runner(Stage(config, weights, kernels_for(DEVICE, kernels)), cache)


def excess_error(forwards, embedding_on_host=False):
    """The worst row's error, over the worst that the reference kernels make in 16 bits."""
    with computing_on(DEVICE):
        ours, rounded = runner_on("triton", DTYPE), runner_on("reference", DTYPE)
        reference = runner_on("reference", "float32")
        if embedding_on_host:
            ours.stage.embedding = ours.stage.embedding.on_host()
        if ON_GPU:
            ours.capture(40, 512, (1, 5))
        torch.manual_seed(0)
        tables, vocab = torch.randperm(len(ours.cache.blocks)).view(-1, 128).tolist(), ours.stage.config.vocab_size
        lengths, errors = [0] * len(tables), {ours: [], rounded: []}
        for counts in forwards:
            chunks = []
            for request, count in enumerate(counts):
                chunks.append(Chunk(torch.randint(vocab, (count,)).tolist(), lengths[request], tables[request]))
                lengths[request] += count
            logits = {each: each.stage.logits(each.forward(chunks)[-256:]) for each in (ours, rounded, reference)}
            assert not ON_GPU or not torch.equal(logits[ours], logits[ours].bfloat16().float())  # never rounded
            for runner, found in errors.items():
                found.append((logits[runner] - logits[reference]).norm(dim=1) / logits[reference].norm(dim=1))
        return (torch.cat(errors[ours]).max() / torch.cat(errors[rounded]).max()).item()


@pytest.mark.parametrize("embedding_on_host", [False, True] if ON_GPU else [False])
def test_16_bit_logits_match_the_reference(embedding_on_host):
    assert excess_error(FORWARDS, embedding_on_host) < 1.5


def test_decoding_that_skips_a_block_of_keys_would_be_caught(monkeypatch):
    def plan_work_items(batch, *arguments, usual=attention.plan_work_items, **keywords):
        return usual(replace(batch, kv_lens=batch.kv_lens - 16 * (batch.max_query_len == 1)), *arguments, **keywords)

    monkeypatch.setattr(attention, "plan_work_items", plan_work_items)
    assert excess_error([[100 if ON_GPU else 20], [1]]) > 3
