"""What an emulated card runs in a stage's place. It takes the stage's time, and makes tokens without any weights.

A token is a hash of its context and its noise, so every mode must still agree with plain decoding. The context is read
from the paged cache of each group, so a wrong block, a lost copy or a block that was freed too soon changes the tokens.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from runtime.executor.emulated.clock import Clock
from runtime.executor.emulated.drafts import DraftScript
from runtime.executor.emulated.roofline import Cost, Lengths, Requests, Roofline
from runtime.executor.emulated.transfers import EmulatedGroup
from runtime.kernels.interface import Batch, Penalised
from runtime.kernels.reference import ReferenceKernels
from runtime.model.chunk import Chunk, EarlyDrafts
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter, AdapterLayer, one_draft_each
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.graphs import launch_bound_tokens
from runtime.model.kv_cache import ADAPTER_LAYER, KVCache, LayerCache
from runtime.model.runner import Runner
from runtime.model.sampling.candidates import MOST_CANDIDATES, needs_whole_logits
from runtime.model.sampling.rule import SamplingRule
from runtime.model.sharding import ShardedStage
from runtime.model.weight_shapes import WeightShapes

Words = NDArray[Any]  # uint64
TOKEN, CONTEXT = 0, 1  # the two columns of the residual stream
_SPECIAL_TOKENS = 32
_HOST_TABLE_ROWS = 2048


def _mix(x: Words) -> Words:
    """Hashes each word with SplitMix64's finaliser."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def term_of(tokens: Words, positions: NDArray[Any]) -> Words:
    """What each token adds to the context."""
    return _mix(tokens + ((positions.astype(np.uint64) + 1) << 32))


def _uniform(x: Words) -> NDArray[np.float64]:
    """Turns hashes into numbers above 0 and below 1."""
    return ((x >> 12) + 0.5) / 2**52


def hashes_of(contexts: Words, settings: NDArray[np.int32]) -> Words:
    """The hash that decides the target's next token, after each context and under its sampling settings."""
    noise_keys = settings.view(np.uint64)[:, 0]
    has_temperature = settings[:, 3] != 0
    return _mix(contexts ^ (noise_keys * has_temperature))


class _Contexts:
    """Computes each token's context, which is the sum of a hash of every token and position up to it.

    A position's key in the cache is its context, from which the sequence's next chunk goes on. In a group with a
    window, its value is the position itself, and each chunk checks the oldest one that it sees.
    """

    def __init__(self, tokens: Words, batch: Batch, query_lens: Lengths) -> None:
        self._lengths = query_lens[query_lens > 0]
        first_rows = batch.query_starts.numpy()[: len(self._lengths)]
        self._positions = batch.positions.numpy()[: len(tokens)]
        self._starts = self._positions[first_rows]
        terms = term_of(tokens, self._positions)
        self._sums = terms.cumsum()
        self._of_earlier_rows = (self._sums - terms)[first_rows]

    def through(self, batch: Batch, keys: Words, values: Words, window: int) -> Words:
        """The contexts according to one cache group, which then has them. Its arrays are [blocks, block_size]."""
        size = keys.shape[1]
        block_ids = batch.block_ids.numpy()
        table_starts = batch.table_starts.numpy()[: len(self._starts)]
        slots = np.divmod(batch.slots.numpy()[: len(self._sums)], size)
        last = np.maximum(self._starts - 1, 0)
        earlier = keys[block_ids[table_starts + last // size], last % size] * (self._starts > 0)
        if window:
            values[slots] = self._positions
            oldest = np.maximum(self._starts - window + 1, 0)
            earlier += values[block_ids[table_starts + oldest // size], oldest % size] - oldest.astype(np.uint64)
        keys[slots] = contexts = self._sums + np.repeat(earlier - self._of_earlier_rows, self._lengths)
        return contexts


class _SamplerKernels(ReferenceKernels):
    name = "emulated"

    def __init__(self, clock: Clock, roofline: Roofline) -> None:
        self._clock = clock
        self._roofline = roofline

    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        self._clock.launch(self._roofline.penalties(len(penalised.rows), penalised.seen))


class EmulatedStage(Stage):
    """A stand-in for a stage. Its tokens ignore filters and penalties and never end an answer; logprobs are uniform."""

    calls_only_kernels = False
    layer_numbers = range(0)  # The stand-in keeps its own view of the cache.

    def __init__(self, stage: Stage, cache: KVCache, clock: Clock, script: DraftScript, vocab_size: int) -> None:
        """`vocab_size` is the target's, among whose tokens a drafter samples."""
        self.clock = clock
        self.roofline = Roofline(clock.card, stage, cache.layout)
        self.kernels = _SamplerKernels(clock, self.roofline)
        self.config = self.whole_config = replace(stage.whole_config, hidden_size=2, vocab_size=vocab_size)
        self.real_config = stage.config
        self.device = stage.device
        self.embedding = stage.embedding
        self.embedding_on_host = stage.embedding_on_host
        self.head = stage.head
        self.final_norm = stage.final_norm
        if stage.embedding_on_host:
            self._host_table = torch.ones(_HOST_TABLE_ROWS, stage.config.hidden_size, dtype=stage.config.dtype)
        self._first_layer = stage.layer_numbers.start
        self._shards = stage.shards if isinstance(stage, ShardedStage) else None
        self._is_adapter = ADAPTER_LAYER in stage.layer_numbers
        kv = cache.blocks[:, int(self._is_adapter), :, 0, :, 0].numpy().view(np.uint64)
        self._keys, self._values = kv.swapaxes(0, 1)
        self._windows = self.roofline.recording.windows or {0: 0}  # A recurrent state holds nothing here.
        self._script = script
        # Special tokens, and so the ends of answers, are at the very start of a vocabulary or at its very end.
        margin = min(vocab_size // 4, max(_SPECIAL_TOKENS, vocab_size // 50))
        self._ordinary_tokens = np.arange(margin, vocab_size - margin, dtype=np.int32)
        self._sampled_rows = np.empty((0, 2), np.uint64)  # the stream that `logits` was last given

    def new_hidden(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.config.hidden_size, dtype=torch.int64)

    def embed(self, tokens: Tensor) -> Tensor:
        self.clock.launch(self.roofline.embedding(len(tokens)))
        return tokens.long()[:, None].repeat(1, 2)

    def embed_on_host(self, tokens: list[int]) -> Tensor:
        """Really gathers and stages the rows, from a small table, since that is the host's own work."""
        ids = torch.tensor(tokens)
        staged = F.embedding(ids % _HOST_TABLE_ROWS, self._host_table).clone()
        self.clock.launch(Cost(staged.nbytes / (self.clock.card.host_link_gb_s * 1e9), 2))
        return ids[:, None].repeat(1, 2)

    def _launch_layers(self, rows: int, batch: Batch) -> Lengths:
        """Takes the layers' time, and returns each request's rows."""
        if isinstance(self._shards, EmulatedGroup):
            self._shards.align()
        query_lens = np.diff(batch.query_starts.numpy()).astype(np.int64)
        requests = Requests.each_of(query_lens, batch.kv_lens.numpy().astype(np.int64))
        self.clock.launch(self.roofline.forward(rows, requests))
        return query_lens

    def forward(
        self,
        hidden: Tensor,
        batches: Sequence[Batch],
        cache: Sequence[LayerCache],
        taps: Mapping[int, Tensor] = {},
        tokens: Tensor | None = None,
    ) -> Tensor:
        query_lens = self._launch_layers(len(hidden), batches[0])
        stream = hidden.numpy().view(np.uint64)[: query_lens.sum()]
        contexts = _Contexts(stream[:, TOKEN], batches[0], query_lens)
        has_context = self.embedding is None
        for group, window in self._windows.items():
            own = contexts.through(batches[group], self._keys, self._values, window)
            # The context stays right only if this group agrees with all groups and stages before it.
            stream[:, CONTEXT] = own + 3 * (own - stream[:, CONTEXT]) if has_context else own
            has_context = True
        for layer, tap in taps.items():
            if layer >= self._first_layer:
                tap[: len(hidden)] = hidden
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns zeros on untouched pages, which cost the host nothing unless logprobs are asked for."""
        self.clock.launch(self.roofline.head(len(hidden)))
        self._sampled_rows = hidden.numpy().view(np.uint64)
        zeros = mmap.mmap(-1, 4 * len(hidden) * self.config.vocab_size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(zeros, dtype=torch.float32).view(len(hidden), -1)

    def _hashes(self, settings: Tensor) -> Words:
        """The hash that decides the target's token, for each row of the last logits."""
        return hashes_of(self._sampled_rows[:, CONTEXT], settings.numpy())

    def _tokens_of(self, hashes: Words) -> NDArray[np.int32]:
        return self._ordinary_tokens[hashes % len(self._ordinary_tokens)]

    def sample(self, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
        whole_rows = sum(needs_whole_logits(rule, MOST_CANDIDATES) for rule in rules) if self._shards else 0
        self.clock.launch(self.roofline.sampling(len(settings), whole_rows))
        if self.clock.graph_launched_at is not None:  # Only a whole round samples inside a graph.
            self.clock.launch(self.roofline.round_bookkeeping(for_a_draft=False))
        return torch.from_numpy(self._tokens_of(self._hashes(settings)))

    def sample_drafts(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(settings)
        cost = self.roofline.sampling(rows, whole_rows=rows)
        if self.clock.graph_launched_at is not None:
            cost = cost.plus(self.roofline.round_bookkeeping(for_a_draft=True))
        self.clock.launch(cost if self._is_adapter else cost.plus(self.roofline.probabilities(rows)))
        tokens, probabilities = self._ranked(settings, 1)
        return tokens[:, 0], probabilities[:, 0]

    def rank_drafts(self, logits: Tensor, settings: Tensor, count: int, excluded: Tensor) -> tuple[Tensor, Tensor]:
        rows = len(settings)
        self.clock.launch(self.roofline.ranking(rows, count))
        tokens, probabilities = self._ranked(settings, count + 1)
        is_excluded = tokens == excluded[:, None]
        kept = is_excluded.argsort(dim=1, stable=True)[:, :count]
        return tokens.gather(1, kept), probabilities.gather(1, kept)

    def _ranked(self, settings: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's draft and runners-up, [rows, count]. The script says where the target's token is among them.

        A runner-up has half the probability that those before it leave, and at most the draft's.
        """
        hashes = self._hashes(settings)
        confidences, ranks = self._script.draw(_uniform(_mix(hashes + 1)), _uniform(_mix(hashes + 2)))
        places = np.arange(count)
        ordinary = len(self._ordinary_tokens)
        # A row's tokens are consecutive ordinary ones, which begin `ranks` before the target's.
        targets = (hashes % ordinary).astype(np.int64)
        tokens = self._ordinary_tokens[((targets - ranks)[:, None] + places) % ordinary]
        probabilities = np.minimum(confidences[:, None], (1 - confidences[:, None]) / 2.0**places)
        probabilities[:, 0] = confidences
        return torch.from_numpy(tokens), torch.from_numpy(probabilities.astype(np.float32))


class EmulatedRunner(Runner):
    """Runs a stand-in, with the graphs and the copies that its real stage would have."""

    stage: EmulatedStage

    @property
    def launch_bound_tokens(self) -> int:
        return launch_bound_tokens(self.stage.real_config)

    def copy_blocks(self, copy: Sequence[int], with_token_ids: bool = False) -> None:
        """Gathering the blocks and scattering them each read and write every byte."""
        size = len(copy) // 2 * self.cache.layout.block.block_bytes
        self.stage.clock.launch(Cost(2 * self.stage.clock.card.kernel_seconds(2 * size), 3))
        super().copy_blocks(copy, with_token_ids)


def adapter_stage(first: Stage, like_layer: int, draft_vocab_size: int) -> Stage:
    """The stage of an adapter that has no weights."""
    stage = AdapterLayer(first, WeightShapes(first.whole_config), like_layer).stage
    draft_vocabulary_for(stage, draft_vocab_size, first.own_tokens)
    return stage


class ScriptedAdapter(Adapter):
    """An adapter whose logprobs are those of the scripted chances. It has no length predictor."""

    def __init__(self, stage: EmulatedStage, cache: KVCache) -> None:
        self._stage = stage
        self.runner = EmulatedRunner(stage, cache)

    def draft(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Callable[[], EarlyDrafts]:
        wanted = one_draft_each(chunks, logprobs=None)
        hidden = self.runner.forward(wanted, hidden=exit_hidden.clone())
        samples = self.runner.sample(hidden, wanted, with_probabilities=True)
        self._stage.clock.launch(self._stage.roofline.around_an_adapter(len(exit_hidden), len(samples.tokens)))
        logprobs = [each for piece in samples.probabilities for each in piece.clamp(min=1e-30).log().tolist()]
        return lambda: EarlyDrafts(samples.tokens.tolist(), logprobs)
