"""One shard of one stage: it does an executor's commands on its device, in whichever process it lives."""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from runtime.executor.commands import Loaded, Move, Moved, Ran, Rehearse, Run
from runtime.executor.links import Links
from runtime.executor.loading import Loader
from runtime.executor.processes import watchdog
from runtime.executor.spec import ExecutorSpec, Post
from runtime.executor.stopwatch import Stopwatch
from runtime.kernels.cores import thread_limit
from runtime.model.chunk import Drafting
from runtime.model.drafting import run_drafting
from runtime.model.runner import computing_on
from runtime.model.sampler import Samples
from runtime.model.staging import Download, upload

Pending = Callable[[], Ran]  # waits for the device
_SLOWDOWN_ALLOWED = 20


def _rows_of(command: Run | Rehearse) -> int:
    if isinstance(command, Rehearse):
        return command.rows
    chunks = [*command.chunks, *(command.drafting.chunks if command.drafting else ())]
    return max(1, sum(len(chunk.tokens) for chunk in chunks))


class Rank:
    def __init__(self, spec: ExecutorSpec, post: Post, device: torch.device) -> None:
        self.device, self._spec = device, spec
        with computing_on(device), watchdog.within(watchdog.START_SECONDS):
            self._links = Links(spec, post, device)
            self.holdings = Loader(spec, post, device, self._links).load()
        self._reports = post.rank % spec.shards == 0  # the other shards have the same results
        self._last_draws: Tensor | None = None
        self._patience = watchdog.patience()
        self._row_seconds: deque[float] = deque(maxlen=16)  # of the last runs

    def describe(self) -> Loaded:
        runner, copier = self.holdings.runner, self.holdings.copier
        description = f"{self.device} with {runner.stage.kernels.name} kernels"
        if self.device.type == "cpu":
            description += f" on up to {thread_limit()} thread(s)"
        if self._spec.ranks > 1:
            description += " over NCCL" if self._links.use_nccl else " over gloo"
        if self.holdings.eager and self.device.type == "cuda":
            description += ", without graphs"
        return Loaded(runner.num_blocks, description, copier.placement if copier else None)

    def launch(self, command: Run | Rehearse) -> Pending:
        """On a GPU it returns once the work is queued."""
        with computing_on(self.device):
            swaps = self._swap(command.swaps) if isinstance(command, Run) else []
            rows, work = _rows_of(command), object()
            watchdog.begin(work, self._seconds_allowed(rows))
            pending = self._run(command) if isinstance(command, Run) else self._rehearse(command)

        def finish() -> Ran:
            ran = pending()
            watchdog.end(work)
            self._row_seconds.append((ran.drafting_seconds + ran.seconds) / rows)
            return ran._replace(swaps=swaps, dma_restarts=sum(each.dma_restarts for each in swaps)) if swaps else ran

        return finish

    def _seconds_allowed(self, rows: int) -> float:
        if not (recent := list(self._row_seconds)):
            return watchdog.START_SECONDS
        # A peer may first wait for its DMA process to be replaced.
        waiting = 3 * self._patience if self._spec.host_tokens else self._patience
        return waiting + _SLOWDOWN_ALLOWED * rows * max(recent)

    def _swap(self, swaps: Sequence[Move]) -> list[Moved]:
        """The forward that follows reuses the blocks written back, and reads those restored, so it waits."""
        moved: list[Moved] = []
        # The two directions are not ordered, and a restore may be into blocks that were just swapped out.
        for _, one_way in itertools.groupby(swaps, key=lambda move: move.to_host):
            copier, moves = self.holdings.copier, list(one_way)
            assert copier is not None
            for move in moves:
                copier.submit(move)
            wanted = len(moved) + len(moves)
            while len(moved) < wanted:
                moved += copier.finished(None)
        return moved

    def _receive(self, run: Run) -> Tensor | None:
        if not (self._links.previous and run.incoming_rows):
            return None
        into = self.holdings.runner.cache.new_empty(run.incoming_rows, self._spec.model.hidden_size)
        hidden = self._links.previous.receive(into)
        return hidden[upload(array("i", run.kept_rows), self.device)] if run.kept_rows else hidden

    def _draft(self, drafting: Drafting) -> Tensor:
        if self._reports:
            return run_drafting(self.holdings.draft_runner or self.holdings.runner, drafting)
        return torch.empty(sum(drafting.depths), dtype=torch.int32, device=self.device)

    def _run(self, run: Run) -> Pending:
        holdings, links = self.holdings, self._links
        hidden = self._receive(run)
        watch = Stopwatch(self.device)
        unread = self._draft(run.drafting) if run.drafting else self._last_draws if run.follows else None
        if unread is not None and not len(unread):
            unread = None
        if unread is not None and links.shards:
            unread = links.shards.from_first(unread)
        watch.mark()

        ran, samples = Ran(run.ticket, 0, 0, 0), None
        if run.chunks:
            hidden = holdings.runner.forward(run.chunks, unread, hidden)
            if links.next is None:
                samples = holdings.runner.sample(hidden, run.chunks, unread).send()
                self._last_draws = samples.tokens
            if holdings.adapter:
                ran = ran._replace(early_drafts=holdings.adapter.draft(run.chunks, hidden))
            if holdings.tap is not None and self._reports:
                ran = ran._replace(tapped=holdings.tap[: len(hidden)].cpu().view(torch.uint8).numpy().tobytes())
        drafts = Download(unread) if unread is not None and samples is None else None
        watch.mark()
        # Last, because NCCL's send holds the GPU until the next tick, and a kernel's first launch would wait for it.
        if links.next and run.chunks and hidden is not None:
            links.next.send(hidden)
        return partial(self._read, ran, watch, samples, drafts)

    def _read(self, ran: Ran, watch: Stopwatch, samples: Samples | None, drafts: Download | None) -> Ran:
        timed = Ran(ran.ticket, watch.started, *watch.laps())  # type: ignore[arg-type]
        if not self._reports:
            return timed
        draws, unread = samples.read() if samples else ([], drafts.wait().tolist() if drafts else [])
        # As on the device, NO_TOKEN becomes 0: a guess like any other.
        unread = [max(0, token) for token in unread]
        return timed._replace(unread=unread, draws=draws, early_drafts=ran.early_drafts, tapped=ran.tapped)

    def _rehearse(self, rehearsal: Rehearse) -> Pending:
        runner = self.holdings.draft_runner if rehearsal.draft else self.holdings.runner
        watch = Stopwatch(self.device)
        watch.mark()
        if runner:
            chunks, hidden = runner.scratch_chunks(rehearsal.rows, 1), None
            if self._links.previous:
                hidden = runner.scratch_hidden(rehearsal.rows)
            hidden = runner.forward(chunks, hidden=hidden)
            if runner.stage.final_norm is not None:
                runner.sample(hidden, chunks)
            if self.holdings.adapter:
                self.holdings.adapter.draft(chunks, hidden)
        watch.mark()
        return partial(self._read, Ran(rehearsal.ticket, 0, 0, 0), watch, None, None)

    def close(self) -> None:
        if self.holdings.copier:
            self.holdings.copier.close()
        del self.holdings, self._last_draws
        if self.device.type == "cuda":
            with computing_on(self.device):
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
