"""Proves what lies between kernels: launching early, graphs, whole rounds, batch invariance and KV copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise, product

import torch
from torch import Tensor

from runtime.executor.commands import CopyKV
from runtime.executor.copier import Copier
from runtime.executor.loading import LoadedModel
from runtime.executor.proofs.findings import Finding
from runtime.executor.proofs.measuring import TOLERANCES, Results, compared, differ, effort_on, hold_up, repeated
from runtime.executor.proofs.stand_in import MOST_REQUESTS
from runtime.executor.spec import ExecutorSpec
from runtime.model.chunk import Chunk, RoundRow
from runtime.model.drafters.head import AutoregressiveStage
from runtime.model.graphs import Recorder, Replay
from runtime.model.runner import Runner, warm_up_rows
from runtime.model.sampling.rule import SamplingRule
from runtime.model.sampling.sampler import log_softmax
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.host_store import HostStore

_CHAIN_LINKS = 50
_LONG_SEQUENCE = 1100  # A sequence of this length has enough keys for attention to split them.
_COPIED_BLOCKS = 4


def prove_early_launch(device: torch.device, finding: Finding) -> Finding:
    from runtime.kernels.triton.early_launch import run_chain
    from runtime.kernels.triton.gpu import Gpu

    gpu = Gpu.of(device)
    start = torch.randint(1000, (gpu.sms, 128), device=device).float()

    def run() -> Results:
        hold_up(device, 30e-6 * _CHAIN_LINKS)  # Only kernels that are already queued can overlap.
        return [run_chain(start, _CHAIN_LINKS, gpu)]

    finding = compared(finding, run(), [start.roll(-_CHAIN_LINKS, 0) + _CHAIN_LINKS], 0)
    return repeated(finding, run, effort_on(device).repeats)


class SwitchedRecorder:
    """Its graphs run their work eagerly until `replays` is set. Each is captured when it is first replayed."""

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self.replays = False

    def __call__(self, run: Replay) -> Replay:
        captured: list[Replay] = []

        def replay() -> object:
            if self.replays and not captured:
                captured.append(self._record(run))
            return captured[0]() if self.replays else run()

        return replay


class ModelProofs:
    """The proofs that run a whole stand-in model, on the variants that were chosen."""

    def __init__(self, model: LoadedModel, recorder: SwitchedRecorder | None, spec: ExecutorSpec) -> None:
        self._model = model
        self._recorder = recorder
        self._spec = spec
        self._repeats = max(2, effort_on(model.runner.device).repeats // 8)
        parts = model, model.drafter, model.adapter
        self._runners = list(dict.fromkeys(part.runner for part in parts if part))

    def _replays_as_it_runs(self, finding: Finding, run: Callable[[int], Results]) -> Finding:
        """`run` takes a seed for its inputs. The capture has other inputs, so that stale results cannot pass."""
        assert self._recorder
        self._recorder.replays = False
        expected = run(0)
        self._recorder.replays = True
        run(1)
        own = compared(finding, run(0), expected, TOLERANCES[self._spec.model.dtype])
        own = repeated(own, partial(run, 0), self._repeats)
        return own._replace(error=max(own.error or 0, finding.error or 0))

    def graphs(self, finding: Finding) -> Finding:
        """A graph of each size of matmul must give what its work gives eagerly, every time."""
        for runner, rows in product(self._runners, warm_up_rows(self._spec.limits.max_num_batched_tokens)):
            if not finding.failure:
                finding = self._replays_as_it_runs(finding, partial(self._batch, runner, rows))
        return finding

    def _batch(self, runner: Runner, rows: int, seed: int) -> Results:
        requests = min(rows, MOST_REQUESTS, self._spec.limits.max_num_seqs)
        chunks = runner.scratch_chunks(requests, min(rows // requests, runner.stage.config.context))
        chunks = [chunk._replace(tokens=[seed + 1, *chunk.tokens[1:]]) for chunk in chunks]
        hidden = runner.scratch_hidden(requests * len(chunks[0].tokens)) + seed
        if isinstance(runner.stage, AutoregressiveStage):  # Its features are an input too, and are overwritten.
            runner.stage.features[: len(hidden)] = hidden
        return _forward(runner, chunks, hidden)

    def whole_rounds(self, finding: Finding) -> Finding:
        rounds = self._model.rounds
        assert rounds and self._spec.draft
        for depth, most in enumerate(rounds.most_sequences):
            if most and not finding.failure:
                count = 1 if depth % 2 else min(most, MOST_REQUESTS)
                finding = self._replays_as_it_runs(finding, partial(self._round, count, depth))
        return finding

    def _round(self, count: int, depth: int, seed: int) -> Results:
        model, draft = self._model, self._spec.draft
        assert model.rounds and model.drafter and draft
        reading = draft.usual_reading(self._spec.max_depth)
        length = reading + draft.lead
        for runner in self._runners:
            runner.cache.blocks.zero_()
        target_chunks = model.runner.scratch_chunks(count, length + depth)
        draft_chunks = model.drafter.runner.scratch_chunks(count, length + (draft.draft_block or depth))
        rows = []
        for row, (own, drafters) in enumerate(zip(target_chunks, draft_chunks, strict=True)):
            rule = SamplingRule(noise_seed=seed * count + row, temperature=1.0)
            first_groups = own.blocks, drafters.blocks
            other_groups = own.other_groups, drafters.other_groups
            rows.append(RoundRow(length, [seed + row] * reading, -1, *first_groups, rule, *other_groups))
        results = model.rounds.launch(rows, depth)()
        tokens = [[*result.drafts, *result.sampled] for result in results]
        return [torch.tensor(tokens), torch.tensor([result.own_drafts.probabilities for result in results])]

    def batch_invariance(self, finding: Finding) -> Finding:
        """One sequence must have the same bits whether it is prefilled, verified or decoded, alone or in a batch."""
        runner = self._model.runner
        most_rows = self._spec.limits.max_num_batched_tokens
        length = min(_LONG_SEQUENCE, runner.stage.config.context)
        whole = [*range(0, length, most_rows), length]
        # The sequence ends with a decoded token, five that are verified, and chunks that fill larger tiles.
        cuts = {length - back for back in (1, 6, 7, 20, 50, 110, 300) if back < length}

        def rows_of(cuts: Sequence[int], neighbours: int) -> Results:
            if self._recorder and self._recorder.replays:  # A capture runs its work twice, which spoils the sequence.
                self._rows_of(runner, cuts, neighbours)
            return self._rows_of(runner, cuts, neighbours)

        expected = rows_of(whole, neighbours=0)
        for neighbours in (0, min(MOST_REQUESTS, self._spec.limits.max_num_seqs) - 1):
            if differ(rows_of(sorted({*whole, *cuts}), neighbours), expected):
                return finding._replace(failure="a sequence's numbers depend on how it is batched")
        return finding._replace(error=0.0)

    def _rows_of(self, runner: Runner, cuts: Sequence[int], neighbours: int) -> Results:
        """The stage's output for a sequence that is run in chunks, and its last logprobs if the stage has the head."""
        length = cuts[-1]
        own, *others = runner.scratch_tables([length, *[1] * neighbours])
        inputs = runner.scratch_hidden(length)
        outputs = []
        for start, end in pairwise(cuts):
            room = self._spec.limits.max_num_batched_tokens - (end - start)
            chunks = [runner.scratch_chunk(tables, [0], 0) for tables in others[:room]]
            tokens = [position % runner.stage.config.vocab_size for position in range(start, end)]
            hidden = torch.cat([inputs[: len(chunks)], inputs[start:end]])
            (hidden,) = _forward(runner, [*chunks, runner.scratch_chunk(own, tokens, start)], hidden)
            outputs.append(hidden[len(chunks) :])
        if runner.stage.final_norm is None:
            return [torch.cat(outputs)]
        return [torch.cat(outputs), log_softmax(runner.stage.logits(hidden[-40:]))[-1]]


def _forward(runner: Runner, chunks: Sequence[Chunk], hidden: Tensor) -> Results:
    embeds = runner.stage.embedding is not None
    return [runner.forward(chunks, hidden=None if embeds else hidden.clone()).clone()]


def _round_trips(copier: Copier, block_size: int, device: torch.device) -> Iterator[Tensor]:
    """Copies whole blocks and parts of blocks to the host and back, and yields whether each came back changed."""
    cache = copier.cache.view(torch.uint8)
    half = _COPIED_BLOCKS // 2
    for tokens in (block_size, max(1, block_size // 3)) * 4:
        values = torch.randint(1, 256, cache[:half].shape, dtype=torch.uint8, device=device)
        cache.zero_()
        hold_up(device, 1e-3)  # A copy must wait for the work before it.
        cache[:half] = values
        out = [(block, block, 0, tokens) for block in range(half)]
        back = [(half + block, block, 0, tokens) for block in range(half)]
        copier.copy_in_order([CopyKV(0, True, out), CopyKV(1, False, back)])
        values[..., tokens:, :] = 0
        yield differ([cache[half:]], [values])


def prove_copies(layout: KVLayout, device: torch.device, placement: str, finding: Finding) -> Finding:
    store = HostStore(layout, _COPIED_BLOCKS * layout.block_size)
    with closing(Copier(store, _COPIED_BLOCKS, device, placement)) as copier:
        if any(_round_trips(copier, layout.block_size, device)):
            return finding._replace(failure="KV came back from the host changed")
    return finding._replace(error=0.0)
