"""A model with no weights. A token is a hash of its context and its noise, so every mode must still agree.

The context is read from paged "KV", of one integer a position, so a wrong block or a lost copy changes the tokens.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.executor.emulated.clock import Clock
from runtime.executor.emulated.roofline import Cost, Roofline
from runtime.kernels import Batch, Matrix, Norm, Penalised
from runtime.kernels.reference import ReferenceKernels
from runtime.model.chunk import Chunk, EarlyDrafts
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter, one_draft_each
from runtime.model.kv_cache import ADAPTER_LAYER, KVCache, LayerCache
from runtime.model.runner import Runner
from runtime.model.sampling.candidates import MOST_CANDIDATES, needs_whole_logits
from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.cache import KVLayout

Words = NDArray[Any]  # uint64
_TOKEN, _CONTEXT = 0, 1  # the columns of the residual stream
_SPECIAL_TOKENS = 32
_HOST_TABLE_ROWS = 2048


def emulated_layout(layers: int, block_size: int) -> KVLayout:
    return KVLayout(layers, 1, 1, torch.int64, block_size)


class EmulatedCache(KVCache):
    """A block holds one integer a position for all its layers, and one more for an adapter's. A state holds nothing."""

    def of_layer(self, layer: int) -> LayerCache:
        group = self.layout.places[layer].group
        has_kv = self.layout.groups[group].holds_kv
        return LayerCache(group if has_kv else 0, self.blocks[:, int(layer == ADAPTER_LAYER)])


def _mix(x: Words) -> Words:
    """SplitMix64's finaliser."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _uniform(x: Words) -> NDArray[np.float64]:
    """Above 0, and below 1."""
    return ((x >> 12) + 0.5) / 2**52


def _contexts(tokens: Words, batch: Batch, kv: Tensor) -> Words:
    """For each token, the sum of a hash of each token and position up to it. It also stores them."""
    size, stored = kv.shape[3], kv.numpy()[:, 0, 0, :, 0].view(np.uint64)  # [blocks, block_size]
    query_starts = batch.query_starts.numpy()
    positions = batch.positions.numpy()[: len(tokens)]
    lengths = np.diff(query_starts)
    firsts = query_starts[:-1][lengths > 0]
    lengths = lengths[lengths > 0]
    before = np.maximum(positions[firsts] - 1, 0)
    blocks = batch.block_ids.numpy()[batch.table_starts.numpy()[: len(firsts)] + before // size]
    earlier = stored[blocks, before % size] * (positions[firsts] > 0)
    terms = _mix(tokens + (positions.astype(np.uint64) + 1 << 32))
    sums = terms.cumsum()
    contexts = sums + np.repeat(earlier - (sums - terms)[firsts], lengths)
    slots = batch.slots.numpy()[: len(tokens)]
    stored[slots // size, slots % size] = contexts
    return contexts


class _Kernels(ReferenceKernels):
    name = "emulated"

    def __init__(self, clock: Clock, roofline: Roofline) -> None:
        self._clock, self._roofline = clock, roofline

    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        self._clock.launch(self._roofline.penalties(len(penalised.rows), penalised.seen))


class EmulatedStage(Stage):
    """Its tokens ignore filters and penalties, and never end an answer. Its logprobs are uniform."""

    calls_only_kernels = False

    def __init__(
        self,
        target: ModelConfig,
        roofline: Roofline,
        clock: Clock,
        is_first: bool,
        is_last: bool,
        acceptance: float | None,
        align: Callable[[], None] | None,
    ) -> None:
        """With an `acceptance` it drafts for `target`. `align` waits for the other shards."""
        self.config = replace(target, hidden_size=2)
        self.device = torch.device("cpu")
        self.layer_numbers = range(0)
        self.kernels = _Kernels(clock, roofline)
        nothing = torch.empty(0)
        self.head = Matrix(nothing, None, target.vocab_size)
        self.embedding = self.head if is_first else None
        self.final_norm = Norm(nothing, 0) if is_last else None
        self._roofline, self._clock, self._align = roofline, clock, align
        self._is_first, self._acceptance = is_first, acceptance
        # Special tokens, and so the ends of answers, are at the very start of a vocabulary or the very end.
        margin = min(target.vocab_size // 4, max(_SPECIAL_TOKENS, target.vocab_size // 50))
        self._drawable = np.arange(margin, target.vocab_size - margin)
        self._drawing_from = np.empty(0, np.uint64)
        self.chances: list[float] | None = None  # if someone wants them: that each draft is right

    def new_hidden(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.config.hidden_size, dtype=torch.int64)

    def embed(self, tokens: Tensor) -> Tensor:
        self._clock.launch(self._roofline.embedding(len(tokens)))
        return tokens.long()[:, None].repeat(1, 2)

    def keep_embedding_on_host(self, config: ModelConfig) -> None:
        """Its rows are then really gathered and staged, from a small table."""
        self.embedding = Matrix(torch.empty(0, device="meta"), None, config.vocab_size)
        self._host_table = torch.ones(_HOST_TABLE_ROWS, config.hidden_size, dtype=config.dtype)

    def embed_on_host(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor(tokens)
        staged = torch.nn.functional.embedding(ids % _HOST_TABLE_ROWS, self._host_table).clone()
        self._clock.launch(Cost(staged.nbytes / (self._clock.card.figures.host_link_gb_s * 1e9), 2))
        return ids[:, None].repeat(1, 2)

    def charge_for_adapting(self, rows: int, drawn: int) -> None:
        self._clock.launch(self._roofline.around_an_adapter(rows, drawn))

    def forward(
        self, hidden: Tensor, batches: Sequence[Batch], cache: Sequence[LayerCache], taps: Mapping[int, Tensor] = {}
    ) -> Tensor:
        batch = batches[0]
        if self._align:
            self._align()
        query_lens = np.diff(batch.query_starts.numpy()).astype(np.int64)
        kv_lens = batch.kv_lens.numpy().astype(np.int64)
        self._clock.launch(self._roofline.forward(len(hidden), query_lens, kv_lens))
        stream = hidden.numpy().view(np.uint64)[: query_lens.sum()]
        for number, (group, kv) in enumerate(dict(cache).items()):
            assert isinstance(kv, Tensor)
            own = _contexts(stream[:, _TOKEN], batches[group], kv)
            # The context stays right only if this KV agrees with that of the groups and stages before.
            stream[:, _CONTEXT] = own if self._is_first and not number else own + own - stream[:, _CONTEXT]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Zeros, which cost nothing unless logprobs are asked for."""
        self._clock.launch(self._roofline.head(len(hidden)))
        self._drawing_from = hidden.numpy().view(np.uint64)[:, _CONTEXT]
        zeros = mmap.mmap(-1, 4 * len(hidden) * self.config.vocab_size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(zeros, dtype=torch.float32).view(len(hidden), -1)

    def _scripted(self, settings: Tensor) -> tuple[Tensor, NDArray[np.float64]]:
        """The tokens, and the chance that each is right."""
        words = settings.numpy()
        noise = words.view(np.uint64)[:, 0] * (words[:, 3] != 0)  # the key, unless the temperature is 0
        choices = _mix(self._drawing_from ^ noise)
        picks = choices % np.uint64(len(self._drawable))
        chances = np.ones(len(choices))
        if self._acceptance is not None:
            # Each draft has its own chance, which is its confidence too. Their mean is the acceptance.
            chances = _uniform(_mix(choices + 1)) ** (1 / max(self._acceptance, 1e-9) - 1)
            picks = (picks + (_uniform(_mix(choices + 2)) >= chances)) % np.uint64(len(self._drawable))
        return torch.from_numpy(self._drawable[picks].astype(np.int32)), chances

    def draw(self, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        whole = sum(self.chances is not None or needs_whole_logits(rule, MOST_CANDIDATES) for rule in rules)
        self._clock.launch(self._roofline.sampling(len(settings), whole))
        tokens, chances = self._scripted(settings)
        if self.chances is not None:
            self.chances += chances.tolist()
        return tokens

    def draw_rated(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        self._clock.launch(self._roofline.sampling(len(settings), 0).plus(self._roofline.rating(len(settings))))
        tokens, chances = self._scripted(settings)
        return tokens, torch.from_numpy(chances.astype(np.float32))


class ScriptedAdapter(Adapter):
    def __init__(self, stage: EmulatedStage, cache: KVCache) -> None:
        stage.embedding, self.vocabulary = None, None
        self._stage, self.runner = stage, Runner(stage, cache)

    def draft(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Callable[[], EarlyDrafts]:
        wanted = one_draft_each(chunks, logprobs=None)
        chances = list[float]()
        self._stage.chances = chances
        samples = self.runner.sample(self.runner.forward(wanted, hidden=exit_hidden.clone()), wanted).send()
        self._stage.charge_for_adapting(len(exit_hidden), len(chances))
        logprobs = np.log(np.maximum(chances, 1e-30))
        return lambda: EarlyDrafts(samples.read().tokens, logprobs.tolist())
