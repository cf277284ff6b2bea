"""One shard of one stage: it does an executor's commands on its device, in whichever process it lives."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.errors import NO_TOKEN
from runtime.executor.commands import Drafted, Loaded, MasksFor, Move, Moved, Ran, Rehearse, Run
from runtime.executor.links import Links
from runtime.executor.loading import Holdings, Loader
from runtime.executor.processes import watchdog
from runtime.executor.spec import ExecutorSpec, Post
from runtime.executor.stopwatch import Stopwatch
from runtime.kernels.cores import thread_limit
from runtime.model.chunk import EarlyDrafts, Masks
from runtime.model.drafting import run_drafting
from runtime.model.runner import computing_on
from runtime.model.sampler import Samples
from runtime.model.staging import Download

Pending = Callable[[], Ran | Drafted]  # waits for the device
Report = Callable[[Pending], object]
_SLOWDOWN_ALLOWED = 20


def _rows_of(command: Run | Rehearse) -> int:
    if isinstance(command, Rehearse):
        return command.rows
    chunks = [*command.chunks, *(command.drafting.chunks if command.drafting else ())]
    return max(1, sum(len(chunk.tokens) for chunk in chunks))


def _is_typical(command: Run | Rehearse) -> bool:
    """Whether its time says anything of later runs' on every rank."""
    return not command.draft if isinstance(command, Rehearse) else bool(command.chunks or command.drafting)


def _guesses(drafts: Sequence[int]) -> Sequence[int]:
    """As on the device, NO_TOKEN becomes 0: a guess like any other."""
    return [max(0, token) for token in drafts] if NO_TOKEN in drafts else drafts


class Arrivals(NamedTuple):
    """What the stage before is to send for a run. Each waits for its tensor."""

    hidden: Callable[[], Tensor]
    drafts: Callable[[], Tensor] | None


class _Forward(NamedTuple):
    watch: Stopwatch
    hidden: Tensor | None = None  # None if nothing follows from it
    unread: Tensor | None = None


class _Begun(NamedTuple):
    """A command whose forward has been launched."""

    command: Run | Rehearse
    swaps: list[Moved]
    forward: _Forward
    watched: object  # its name for the watchdog
    report: Report


class _Results(NamedTuple):
    """A run's, perhaps still on the device."""

    samples: Samples | None = None
    drafts: Download | None = None  # if there are no samples for them to come with
    early_drafts: Callable[[], EarlyDrafts] | None = None
    tapped: Download | None = None


class Rank:
    def __init__(self, spec: ExecutorSpec, post: Post, device: torch.device) -> None:
        self.device, self._spec = device, spec
        with computing_on(device), watchdog.within(watchdog.START_SECONDS):
            self._links, self.holdings = self._load(post)
        self._stage, shard = divmod(post.rank, spec.shards)
        self._reports = shard == 0  # the other shards have the same results
        self._last_draws: Tensor | None = None
        self._awaiting_masks: dict[int, _Begun] = {}  # by ticket; at most one
        self._patience = watchdog.patience()
        self._row_seconds: deque[float] = deque(maxlen=16)  # of the last runs

    def _load(self, post: Post) -> tuple[Links, Holdings]:
        links = Links(self._spec, post, self.device)
        return links, Loader(self._spec, post, self.device, links).load()

    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device)

    @property
    def asynchronous(self) -> bool:
        return self.device.type != "cpu"

    def _description(self) -> str:
        description = f"{self.device} with {self.holdings.runner.stage.kernels.name} kernels"
        if self.device.type == "cpu":
            description += f" on up to {thread_limit()} thread(s)"
        if self._spec.ranks > 1:
            description += " over NCCL" if self._links.use_nccl else " over gloo"
        return description

    def describe(self) -> Loaded:
        holdings, description = self.holdings, self._description()
        description += ", without graphs" if holdings.eager and self.asynchronous else ""
        return Loaded(holdings.runner.num_blocks, description, holdings.copier.placement if holdings.copier else None)

    def expect(self, run: Run) -> Arrivals | None:
        """Posts a run's receives. It may be called early, from another thread, for each run in turn."""
        link, runner = self._links.previous, self.holdings.runner
        if link is None or not run.chunks:
            return None
        rows, drafts = sum(len(chunk.tokens) for chunk in run.chunks), sum(run.drafting.depths if run.drafting else ())
        hidden = link.post_receive(runner.stage.new_hidden(rows))
        return Arrivals(hidden, link.post_receive(self._no_tokens(drafts)) if drafts else None)

    def _no_tokens(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.device)

    def launch(self, command: Run | Rehearse, report: Report, arrivals: Arrivals | None = None) -> None:
        """On a GPU it returns once the work is queued. `report` is given each answer as soon as that is under way."""
        with computing_on(self.device):
            swaps, watched = self._swap(command.swaps) if isinstance(command, Run) else [], object()
            watchdog.begin(watched, self._seconds_allowed(_rows_of(command)))
            forward = self._run(command, arrivals, report) if isinstance(command, Run) else self._rehearse(command)
            begun = _Begun(command, swaps, forward, watched, report)
            if isinstance(command, Run) and command.masked and command.chunks and not self._links.next:
                self._awaiting_masks[command.ticket] = begun
            else:
                self._conclude(begun, None)

    def take_masks(self, given: MasksFor) -> None:
        if begun := self._awaiting_masks.pop(given.ticket, None):  # a run may have settled to no rows at all
            with computing_on(self.device):
                self._conclude(begun, given.masks)

    def _conclude(self, begun: _Begun, masks: Masks | None) -> None:
        results = self._results(begun.command, begun.forward, masks) if isinstance(begun.command, Run) else _Results()
        begun.forward.watch.mark()
        begun.report(partial(self._answer, begun, results))

    def _answer(self, begun: _Begun, results: _Results) -> Ran:
        command, swaps, watch = begun.command, begun.swaps, begun.forward.watch
        drafting, forward = laps = watch.laps()
        times = watch.started, drafting, forward, watch.busy_seconds(laps)
        ran = Ran(command.ticket, self._stage, *times, sum(each.dma_restarts for each in swaps), swaps)
        watchdog.end(begun.watched)
        if _is_typical(command):
            self._row_seconds.append(sum(laps) / _rows_of(command))
        return self._with_results(ran, results) if self._reports else ran

    def _seconds_allowed(self, rows: int) -> float:
        if not (recent := list(self._row_seconds)):
            return watchdog.START_SECONDS
        # A peer may first wait for its DMA process to be replaced.
        waiting = 3 * self._patience if self._spec.host_tokens else self._patience
        return waiting + _SLOWDOWN_ALLOWED * self._spec.stages * rows * max(recent)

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

    def _unread(self, run: Run, arrivals: Arrivals | None) -> Tensor | None:
        """What the run's negative tokens stand for. Every shard takes the first's."""
        if arrivals:
            return arrivals.drafts() if arrivals.drafts else None
        unread = self._last_draws if run.follows else None
        if run.drafting and self._reports:
            unread = run_drafting(self.holdings.draft_runner or self.holdings.runner, run.drafting)
        elif run.drafting:
            unread = self._no_tokens(sum(run.drafting.depths))
        if unread is None or not len(unread):
            return None
        return self._links.shards.from_first(unread) if self._links.shards else unread

    def _run(self, run: Run, arrivals: Arrivals | None, report: Report) -> _Forward:
        hidden = arrivals.hidden() if arrivals else None
        watch = self._stopwatch()
        unread = self._unread(run, arrivals)
        watch.mark()
        if run.reports_drafts and self._reports and self._stage == 0:
            drafts = Download(self._no_tokens(0) if unread is None else unread)
            report(lambda: Drafted(run.ticket, _guesses(drafts.wait().tolist())))
        return _Forward(watch, self.holdings.runner.forward(run.chunks, unread, hidden) if run.chunks else None, unread)

    def _results(self, run: Run, forward: _Forward, masks: Masks | None) -> _Results:
        """Launches all that follows a forward."""
        holdings, onward, (_, hidden, unread) = self.holdings, self._links.next, forward
        if hidden is None:
            return _Results(drafts=None if unread is None else Download(unread))
        samples = early_drafts = tapped = None
        if onward:  # before the adapter runs, so that the transfer has that much of a start
            for tensor in (hidden,) if unread is None else (hidden, unread):
                onward.send(tensor)
        else:
            samples = holdings.runner.sample(hidden, run.chunks, unread, masks).send()
            self._last_draws = samples.tokens
        if holdings.adapter:
            early_drafts = holdings.adapter.draft(run.chunks, hidden)
        if holdings.tap is not None and self._reports:
            tapped = Download(holdings.tap[: len(hidden)].clone())
        return _Results(samples, None, early_drafts, tapped)

    def _with_results(self, ran: Ran, results: _Results) -> Ran:
        samples, drafts, early_drafts, tapped = results
        draws, unread = samples.read() if samples else (ran.draws, drafts.wait().tolist() if drafts else [])
        return ran._replace(
            unread=_guesses(unread),
            draws=draws,
            early_drafts=early_drafts() if early_drafts else ran.early_drafts,
            tapped=tapped.wait().view(torch.uint8).numpy().tobytes() if tapped else b"",
        )

    def _rehearse(self, rehearsal: Rehearse) -> _Forward:
        runner = self.holdings.draft_runner if rehearsal.draft else self.holdings.runner
        chunks = runner.scratch_chunks(rehearsal.rows, 1, rehearsal.context) if runner else []
        hidden = runner.scratch_hidden(rehearsal.rows) if runner and self._links.previous else None
        watch = self._stopwatch()
        watch.mark()
        if runner:
            hidden = runner.forward(chunks, hidden=hidden)
            if runner.stage.final_norm is not None:
                runner.sample(hidden, chunks)
            if self.holdings.adapter:
                self.holdings.adapter.draft(chunks, hidden)
        return _Forward(watch)

    def close(self) -> None:
        if self.holdings.copier:
            self.holdings.copier.close()
        del self.holdings, self._last_draws, self._awaiting_masks
        if self.device.type == "cuda":
            with computing_on(self.device):
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
