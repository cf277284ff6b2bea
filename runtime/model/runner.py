"""A stage with its cache: runs chunks, eagerly or as a graph, and samples from the result."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from runtime.kernels.interface import Batch
from runtime.model.chunk import Chunk, Masks, mask_bytes
from runtime.model.decoder import Stage
from runtime.model.graphs import Graphs, Recorder, cuda_recorder, launch_bound_tokens
from runtime.model.kv_cache import KVCache
from runtime.model.sampling.logits import TokenHistory
from runtime.model.sampling.rule import Penalties, SamplingRule
from runtime.model.sampling.sampler import Ranking, Samples
from runtime.model.staging import on_host, pack_batch, resolve, upload, view_batch
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.groups import GroupTable

StageForward = Callable[[Sequence[Chunk], Tensor], Tensor]  # runs chunks on the hidden states that enter a stage
_LONG_PREFILL_TOKENS = 512  # With more tokens, the device and not the launches sets an eager forward's pace.
_MOST_COPIED_BYTES = 2**27  # Blocks are copied through a temporary, which must fit the room for library workspaces.
_EVERY_OPTION = SamplingRule(logprobs=1, penalties=Penalties(2))  # This rule launches every sampling kernel.


def warm_up_rows(most_rows: int) -> list[int]:
    """Powers of two, up to the first that holds `most_rows`. The kernels treat all sizes above 512 alike."""
    return [2**power for power in range(11) if 2**power < 2 * max(2, most_rows)]


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Turns on inference mode and selects the GPU. Both are settings of a thread, and any thread may run a step."""
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


class Runner:
    """The model runner of one stage. Call its methods inside `computing_on(runner.device)`."""

    after_forward: Callable[[Batch], None] | None = None  # This hook is part of each forward and each graph.

    def __init__(self, stage: Stage, cache: KVCache, tapped: Iterable[int] = (), most_rows: int = 0) -> None:
        """Each forward copies each `tapped` layer's input to `taps`. The caller fills in those of earlier stages."""
        self.taps = taps = {layer: stage.new_hidden(most_rows) for layer in tapped}
        self.stage = stage
        self.cache = cache
        self.device = cache.blocks.device
        self.groups = cache.layout.groups
        self.block_sizes = [group.slots for group in self.groups]
        self.graphs: Graphs | None = None
        self._embeds = stage.embedding is not None and not stage.embedding_on_host
        history_blocks = 0 if stage.final_norm is None else len(cache.blocks)  # Only the last stage samples.
        self._history = TokenHistory(history_blocks, self.groups[0].block_size, self.device)
        self.layer_caches = layer_caches = [cache.of_layer(layer) for layer in stage.layer_numbers]

        def run_layers(hidden: Tensor, batches: Sequence[Batch], tokens: Tensor | None = None) -> None:
            if (result := stage.forward(hidden, batches, layer_caches, taps, tokens)) is not hidden:
                hidden.copy_(result)

        self._run_layers: Callable[[Tensor, Sequence[Batch], Tensor], None] = run_layers
        if stage.calls_only_kernels:
            replay = stage.kernels.replayed(run_layers, stage.new_hidden(0), len(self.groups))
            self._run_layers = lambda hidden, batches, tokens: replay(hidden, batches)

    @property
    def launch_bound_tokens(self) -> int:
        return launch_bound_tokens(self.stage.config)

    def _compute(self, tokens: Tensor, hidden: Tensor, batches: Sequence[Batch]) -> None:
        self._run_layers(hidden, batches, tokens)
        if self.after_forward:
            self.after_forward(batches[0])

    def forward_on_device(self, tokens: Tensor, batches: Sequence[Batch]) -> Tensor:
        """Runs a batch that was made on the device, and returns its residual stream."""
        hidden = self.stage.embed(tokens)
        self._compute(tokens, hidden, batches)
        return hidden

    def forward(
        self, chunks: Sequence[Chunk], last_samples: Tensor | None = None, hidden: Tensor | None = None
    ) -> Tensor:
        """Returns the residual stream after this stage, which is valid until the next call.

        A later stage is given `hidden`. A negative token in a chunk is an index into `last_samples`.
        """
        with self.stage.kernels.computing():
            if self.groups.keep_all:
                return self._forward(chunks, last_samples, hidden)
            tables = [table for chunk in chunks for table in chunk.other_groups]
            for copy in filter(None, [table.copied_before for table in tables]):
                self.copy_blocks(copy)
            hidden = self._forward(chunks, last_samples, hidden)
            for copy in filter(None, [table.copied_after for table in tables]):
                self.copy_blocks(copy)
            return hidden

    def copy_blocks(self, copy: Sequence[int], with_token_ids: bool = False) -> None:
        """`copy` lists the sources, and then as many destinations, none of which is a source."""
        pairs = upload(array("q", copy), self.device).view(2, -1)
        kv = self.cache.blocks.flatten(1).view(torch.int32)
        for words in (kv, self._history.tokens) if with_token_ids else (kv,):
            block_bytes = max(1, words[0].nbytes)
            blocks_at_once = max(1, _MOST_COPIED_BYTES // block_bytes)
            for sources, destinations in pairs.split(blocks_at_once, dim=1):
                words.index_copy_(0, destinations, words.index_select(0, sources))

    def _forward(self, chunks: Sequence[Chunk], last_samples: Tensor | None, hidden: Tensor | None) -> Tensor:
        if hidden is None and not self._embeds:
            hidden = self.stage.embed_on_host([token for chunk in chunks for token in chunk.tokens])
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = sum(lengths)
        longest = max(lengths)
        graphs = self.graphs
        all_from_start = not any(chunk.start for chunk in chunks)
        if all_from_start and tokens > _LONG_PREFILL_TOKENS and self.stage.kernels.prefers_whole_prompts_eager:
            graphs = None
        if graphs and (shape := graphs.shape_for(tokens, len(chunks), longest)):
            graphs.load(on_host(pack_batch(chunks, self.block_sizes, shape.tokens, shape.requests), self.device))
            ids, replay = graphs[shape]
            static = graphs.hidden[:tokens]
            if hidden is not None:
                static.copy_(hidden)
            elif last_samples is not None:
                ids.copy_(resolve(ids, last_samples))
            replay()
            return static
        ids, batches = self.upload_batch(chunks, all_from_start)
        ids = resolve(ids, last_samples)
        hidden = self.stage.embed(ids) if hidden is None else hidden
        self._compute(ids, hidden, batches)
        return hidden

    def upload_batch(self, chunks: Sequence[Chunk], all_from_start: bool = False) -> tuple[Tensor, list[Batch]]:
        """The chunks' token ids and each cache group's batch, on the device and with no padding."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        packed = upload(pack_batch(chunks, self.block_sizes, sum(lengths), len(chunks)), self.device)
        return view_batch(packed, len(self.groups), sum(lengths), len(chunks), max(lengths), all_from_start)

    def sample(
        self,
        hidden: Tensor,
        chunks: Sequence[Chunk],
        last_samples: Tensor | None = None,
        masks: Masks | None = None,
        with_probabilities: bool = False,
        ranking: Ranking | None = None,
    ) -> Samples:
        with self.stage.kernels.computing():
            return Samples(self.stage, self._history, hidden, chunks, last_samples, masks, with_probabilities, ranking)

    def scratch_tables(self, lengths: Iterable[int]) -> list[list[GroupTable]]:
        """Each cache group's table, for made-up sequences. They take the first blocks, so must precede real work."""
        blocks = itertools.cycle(range(len(self.cache.blocks)))
        sequences = []
        for length in lengths:
            tables = [group.new_table(BlockPool(0)) for group in self.groups]
            for group, table in zip(self.groups, tables, strict=True):
                table.blocks += itertools.islice(blocks, group.missing(table, length))
            sequences.append(tables)
        return sequences

    def scratch_chunk(self, tables: Sequence[GroupTable], tokens: Sequence[int], start: int) -> Chunk:
        """A chunk of one of the sequences from `scratch_tables`, in which every row samples."""
        end = start + len(tokens)
        first, *others = (group.for_range(table, start, end) for group, table in zip(self.groups, tables, strict=True))
        return Chunk(tokens, start, first.blocks, len(tokens), SamplingRule(temperature=1.0), other_groups=others)

    def scratch_chunks(self, requests: int, query_len: int, context: int = 0) -> list[Chunk]:
        """Made-up chunks for warming up and timing."""
        # Equal tokens would all choose the same experts, and so look cheaper than real ones.
        tokens = itertools.cycle(range(self.stage.config.vocab_size))
        sequences = self.scratch_tables([context + query_len] * requests)
        return [self.scratch_chunk(tables, list(itertools.islice(tokens, query_len)), context) for tables in sequences]

    def scratch_batch(self, rows: int, max_requests: int, context: int) -> list[Chunk]:
        """Scratch chunks of `rows` in all. They are as short as `max_requests` allows, so that they fit a graph."""
        longest = 1 if context else self.stage.config.context
        lengths = [length for length in range(1, min(rows, longest) + 1) if rows % length == 0]
        length = next((each for each in lengths if rows // each <= max_requests), lengths[-1])
        return self.scratch_chunks(rows // length, length, context)

    def scratch_hidden(self, tokens: int) -> Tensor:
        """A later stage's input for `scratch_chunks`. The rows vary, and are the same on every shard."""
        rows = torch.arange(tokens * self.stage.config.hidden_size, device=self.device).view(tokens, -1)
        return self.stage.new_hidden(tokens).copy_((rows * rows % 1009).float().sin())

    def warm_up(self, most_rows: int, forward: StageForward | None = None) -> None:
        """Runs every case of the kernels, so that no request waits for one to compile.

        `forward` is what a step calls, if that is more than this runner's own.
        """
        forward = forward or (lambda chunks, hidden: self.forward(chunks, hidden=hidden))
        earlier = min(1, self.stage.config.context - 1)  # With an earlier position, attention reads the cache.
        contexts = (earlier, 0) if self.stage.kernels.prefers_whole_prompts_eager else (earlier,)
        for rows, context in itertools.product(warm_up_rows(most_rows), contexts):
            length = min(rows, self.stage.config.context - context)
            chunks = self.scratch_chunks(rows // length, length, context)
            hidden = forward(chunks, self.scratch_hidden(len(chunks) * length))
            if self.stage.final_norm is not None:
                self.sample(hidden, chunks)
        if self.stage.final_norm is not None:
            any_token = Masks([0], [b"\xff" * mask_bytes(self.stage.whole_config.vocab_size)])
            self.sample(self.scratch_hidden(1), [Chunk([0], 0, [0], 1, _EVERY_OPTION)], masks=any_token)

    def capture(
        self, max_requests: int, max_tokens: int, query_lens: Iterable[int], record: Recorder | None = None
    ) -> None:
        """Captures a series of graphs for each of the `query_lens`, and one for prefill. By default they are CUDA's."""
        widths = [group.table_width(self.stage.config.context, max_tokens) for group in self.groups]
        record = record or cuda_recorder(self.device)

        def forward(ids: Tensor, hidden: Tensor, batches: Sequence[Batch]) -> None:
            if self._embeds:
                hidden.copy_(self.stage.embed(ids))
            self._compute(ids, hidden, batches)

        self.graphs = Graphs(forward, self.stage.new_hidden(0), max_requests, max_tokens, query_lens, widths, record)
