"""One shard of one stage: it does an executor's commands on its device, in whichever process it lives."""

import gc
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.executor.commands import (
    CopiedKV,
    CopyKV,
    Draft,
    Drafted,
    Loaded,
    LoadedInPlace,
    LoadInPlace,
    MasksFor,
    ProfileRun,
    Ran,
    Round,
    Run,
    Verified,
)
from runtime.executor.links import Links
from runtime.executor.loading import Loader
from runtime.executor.processes import watchdog
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch
from runtime.kernels.cores import thread_limit
from runtime.model.chunk import Chunk, EarlyDrafts, Masks
from runtime.model.runner import Runner, computing_on
from runtime.model.sampling.sampler import Samples
from runtime.model.staging import Download

Pending = Callable[[], Ran | Drafted | Verified]  # waits for the device
Report = Callable[[Pending], object]
Arrival = Callable[[], Tensor]  # waits for the stream that the stage before sends
_SLOWDOWN_ALLOWED = 20


def _rows_of(command: Run | ProfileRun) -> int:
    if isinstance(command, ProfileRun):
        return command.rows
    return max(1, sum(len(chunk.tokens) for chunk in command.chunks))


def _is_typical(command: Run | ProfileRun) -> bool:
    """Whether its time says anything of later runs' on every rank."""
    return not command.draft if isinstance(command, ProfileRun) else bool(command.chunks)


class _Forward(NamedTuple):
    watch: Stopwatch
    hidden: Tensor | None = None  # None if nothing follows from it
    unread: Tensor | None = None


class _Begun(NamedTuple):
    """A command whose forward has been launched."""

    command: Run | ProfileRun
    swaps: list[CopiedKV]
    forward: _Forward
    watched: object  # its name for the watchdog
    report: Report


class _Results(NamedTuple):
    """A run's, perhaps still on the device."""

    samples: Samples | None = None
    early_drafts: Callable[[], EarlyDrafts] | None = None
    tapped: Download | None = None


class Rank:
    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, device: torch.device) -> None:
        self.device, self._spec = device, spec
        with computing_on(device), watchdog.within(watchdog.START_SECONDS):
            self._links, self._loader = self._open(placement)
            self.loaded_model = self._loader.load()
        self._stage, shard = divmod(placement.rank, spec.shards)
        self._reports = shard == 0  # the other shards have the same results
        self._last_draws: Tensor | None = None
        self._awaiting_masks: dict[int, _Begun] = {}  # by ticket; at most one
        self._patience = watchdog.patience()
        self._row_seconds: deque[float] = deque(maxlen=16)  # of the last runs

    def _open(self, placement: RankPlacement) -> tuple[Links, Loader]:
        links = Links(self._spec, placement, self.device)
        return links, Loader(self._spec, placement, self.device, links)

    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device)

    @property
    def asynchronous(self) -> bool:
        return self.device.type != "cpu"

    def _description(self) -> str:
        description = f"{self.device} with {self.loaded_model.runner.stage.kernels.name} kernels"
        if self.device.type == "cpu":
            description += f" on up to {thread_limit()} thread(s)"
        if self._spec.ranks > 1:
            description += " over NCCL" if self._links.use_nccl else " over gloo"
        return description

    def describe(self) -> Loaded:
        loaded_model, description = self.loaded_model, self._description()
        description += ", without graphs" if loaded_model.eager and self.asynchronous else ""
        placement = loaded_model.copier.placement if loaded_model.copier else None
        most_in_a_round = loaded_model.rounds.most_sequences if loaded_model.rounds else []
        return Loaded(loaded_model.kv_tokens, description, placement, most_in_a_round)

    def load_in_place(self, command: LoadInPlace) -> LoadedInPlace:
        """The copies follow all earlier work on the device."""
        with computing_on(self.device), watchdog.within(watchdog.START_SECONDS):
            self._loader.load_in_place(self.loaded_model, command.changed)
        return LoadedInPlace()

    def expect(self, run: Run) -> Arrival | None:
        """Posts a run's receive. It may be called early, from another thread, for each run in turn."""
        link, stage = self._links.previous, self.loaded_model.runner.stage
        return link.post_receive(stage.new_hidden(_rows_of(run))) if link and run.chunks else None

    def draft(self, command: Draft) -> Callable[[], Drafted]:
        """On a GPU it returns once the work is queued, and the result waits."""
        drafter = self.loaded_model.drafter
        drafting = command.drafting
        watched = object()
        assert drafter is not None
        rows = sum(len(chunk.tokens) for chunk in drafting.chunks) + sum(drafting.depths)
        with computing_on(self.device):
            watchdog.begin(watched, self._seconds_allowed(rows))
            watch = self._stopwatch()
            drafts = drafter.draft(drafting)
            watch.mark()

        def answer() -> Drafted:
            (seconds,) = laps = watch.laps()
            watchdog.end(watched)
            self._row_seconds.append(seconds / rows)
            return Drafted(command.ticket, watch.started, seconds, watch.busy_seconds(laps), drafts())

        return answer

    def round(self, command: Round) -> Callable[[], Verified]:
        """As `draft`. Only a rank in its engine's process has rounds, and no watchdog watches that."""
        assert self.loaded_model.rounds is not None
        with computing_on(self.device):
            watch = self._stopwatch()
            results = self.loaded_model.rounds.launch(*command)
            watch.mark()

        def answer() -> Verified:
            (seconds,) = laps = watch.laps()
            return Verified(watch.started, seconds, watch.busy_seconds(laps), results())

        return answer

    def launch(self, command: Run | ProfileRun, report: Report, arrival: Arrival | None = None) -> None:
        """On a GPU it returns once the work is queued. `report` is given each answer as soon as that is under way."""
        with computing_on(self.device):
            swaps = self._swap(command.swaps) if isinstance(command, Run) else []
            watched = object()
            watchdog.begin(watched, self._seconds_allowed(_rows_of(command)))
            forward = self._run(command, arrival) if isinstance(command, Run) else self._run_profile(command)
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
        (seconds,) = laps = watch.laps()
        times = watch.started, seconds, watch.busy_seconds(laps)
        ran = Ran(command.ticket, self._stage, *times, sum(each.dma_restarts for each in swaps), swaps)
        watchdog.end(begun.watched)
        if _is_typical(command):
            self._row_seconds.append(seconds / _rows_of(command))
        return self._with_results(ran, results) if self._reports else ran

    def _seconds_allowed(self, rows: int) -> float:
        if not (recent := list(self._row_seconds)):
            return watchdog.START_SECONDS
        # A peer may first wait for its DMA process to be replaced.
        waiting = 3 * self._patience if self._spec.host_tokens else self._patience
        return waiting + _SLOWDOWN_ALLOWED * self._spec.stages * rows * max(recent)

    def _swap(self, swaps: Sequence[CopyKV]) -> list[CopiedKV]:
        """The forward that follows reuses the blocks written back, and reads those restored, so it waits."""
        moved: list[CopiedKV] = []
        # The two directions are not ordered, and a restore may be into blocks that were just swapped out.
        for _, one_way in itertools.groupby(swaps, key=lambda move: move.to_host):
            copier, moves = self.loaded_model.copier, list(one_way)
            assert copier is not None
            for move in moves:
                copier.submit(move)
            wanted = len(moved) + len(moves)
            while len(moved) < wanted:
                moved += copier.finished(None)
        return moved

    def _unread(self, run: Run) -> Tensor | None:
        """What the run's negative tokens stand for. Every shard takes the first's."""
        if not run.follows or self._last_draws is None or not len(self._last_draws):
            return None
        return self._links.shards.from_first(self._last_draws) if self._links.shards else self._last_draws

    def _run(self, run: Run, arrival: Arrival | None) -> _Forward:
        hidden = arrival() if arrival else None
        watch, unread = self._stopwatch(), self._unread(run)
        return _Forward(
            watch, self.loaded_model.runner.forward(run.chunks, unread, hidden) if run.chunks else None, unread
        )

    def _results(self, run: Run, forward: _Forward, masks: Masks | None) -> _Results:
        """Launches all that follows a forward."""
        loaded_model, onward, (_, hidden, unread) = self.loaded_model, self._links.next, forward
        if hidden is None:
            return _Results()
        samples = early_drafts = tapped = None
        if onward:  # before the adapter runs, so that the transfer has that much of a start
            onward.send(hidden)
        else:
            samples = loaded_model.runner.sample(hidden, run.chunks, unread, masks).send()
            self._last_draws = samples.tokens
        if loaded_model.adapter:
            early_drafts = loaded_model.adapter.draft(run.chunks, hidden)
        if loaded_model.tap is not None and self._reports:
            tapped = Download(loaded_model.tap[: len(hidden)].clone())
        return _Results(samples, early_drafts, tapped)

    def _with_results(self, ran: Ran, results: _Results) -> Ran:
        samples, early_drafts, tapped = results
        return ran._replace(
            draws=samples.read() if samples else ran.draws,
            early_drafts=early_drafts() if early_drafts else ran.early_drafts,
            tapped=tapped.wait().view(torch.uint8).numpy().tobytes() if tapped else b"",
        )

    def _scratch_chunks(self, runner: Runner, profile_run: ProfileRun) -> list[Chunk]:
        """A request a row, if a batch may have that many. No graph holds more, so they would be timed eagerly."""
        rows = profile_run.rows
        longest = 1 if profile_run.context else runner.stage.config.context
        lengths = [length for length in range(1, min(rows, longest) + 1) if rows % length == 0]
        length = next((each for each in lengths if rows // each <= self._spec.limits.max_num_seqs), lengths[-1])
        return runner.scratch_chunks(rows // length, length, profile_run.context)

    def _run_profile(self, profile_run: ProfileRun) -> _Forward:
        drafter = self.loaded_model.drafter
        runner = (drafter and drafter.runner) if profile_run.draft else self.loaded_model.runner
        chunks = self._scratch_chunks(runner, profile_run) if runner else []
        hidden = runner.scratch_hidden(profile_run.rows) if runner and self._links.previous else None
        watch = self._stopwatch()
        if runner:
            hidden = runner.forward(chunks, hidden=hidden)
            if runner.stage.final_norm is not None:
                runner.sample(hidden, chunks, rated=profile_run.draft)
            if self.loaded_model.adapter:
                self.loaded_model.adapter.draft(chunks, hidden)
        return _Forward(watch)

    def close(self) -> None:
        if self.loaded_model.copier:
            self.loaded_model.copier.close()
        del self.loaded_model, self._loader, self._last_draws, self._awaiting_masks
        if self.device.type == "cuda":
            with computing_on(self.device):
                torch.cuda.synchronize()
                gc.collect()  # a runner and its graphs refer to each other
                torch.cuda.empty_cache()
