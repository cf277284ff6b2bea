"""One shard of one stage. A rank carries out its executor's commands on its device, in whichever process it lives."""

from array import array
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from runtime.executor.commands import (
    Draft,
    Drafted,
    Features,
    Loaded,
    LoadedInPlace,
    LoadInPlace,
    MasksFor,
    ProfileRun,
    Ran,
    ReadFeatures,
    Round,
    Run,
    Verified,
)
from runtime.executor.devices.real import open_device
from runtime.executor.loading import LoadedModel
from runtime.executor.process_groups import RankGroups
from runtime.executor.processes import watchdog
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch, Times
from runtime.model.chunk import Masks
from runtime.model.runner import computing_on
from runtime.model.staging import Download, upload

Launchable = Run | MasksFor | Draft | Round | ProfileRun | LoadInPlace
Pending = Callable[[], Ran | Drafted | Verified | LoadedInPlace]  # waits for the device, and returns the answer
Arrival = Callable[[], Tensor]  # waits for the hidden states that the previous stage sends
_SLOWDOWN_ALLOWED = 20  # how many times slower than recent work a command may be before it counts as hung


def _rows_of(run: Run) -> int:
    return sum(len(chunk.tokens) for chunk in run.chunks)


def _bytes_of(download: Download) -> bytes:
    return download.wait().view(torch.uint8).numpy().tobytes()


class Rank:
    def __init__(self, spec: ExecutorSpec, placement: RankPlacement) -> None:
        self._spec = spec
        self.device = open_device(spec, placement)
        with computing_on(self.device.torch_device), watchdog.within(watchdog.START_SECONDS):
            self._groups = RankGroups(spec, placement, self.device)
            self.device.prove(placement, self._groups)
            self.loaded_model = LoadedModel(spec, placement, self.device, self._groups)
        self._stage, shard = divmod(placement.rank, spec.shards)
        self._taps = spec.taps_of(placement.rank)
        self._earlier_taps = [layer for layer in self._taps if layer < spec.layers_of(self._stage).start]
        self._reports = shard == 0  # The other shards have the same results.
        self._last_samples: Tensor | None = None  # the tokens that the last run sampled, still on the device
        self._last_run: tuple[Run, Stopwatch] | None = None
        self._awaiting_masks: dict[int, Callable[[Masks], Pending]] = {}  # by ticket: what finishes a masked run
        self._patience = watchdog.patience()
        self._row_seconds: deque[float] = deque(maxlen=16)  # the seconds for each row in recent commands

    def describe(self) -> Loaded:
        model = self.loaded_model
        description = self.device.describe(self._groups.transport)
        if self.device.asynchronous and not model.runner.graphs:
            description += ", without graphs"
        dma_placement = model.copier.placement if model.copier else None
        return Loaded(model.kv_tokens, description, dma_placement, model.rounds.most_sequences if model.rounds else [])

    def expect(self, run: Run) -> Arrival | None:
        """Posts the receive of a run's input. Another thread may call this early, for each run in turn."""
        link = self._groups.previous
        if not (link and run.chunks):
            return None
        streams = 1 + len(self._earlier_taps)
        return link.post_receive(self.loaded_model.runner.stage.new_hidden(streams * _rows_of(run)))

    def _received(self, arrival: Arrival, rows: int) -> Tensor:
        """The residual stream from the stage before. The taps of earlier layers lie after it, as further rows."""
        hidden, *taps = arrival().split(rows)
        for layer, tap in zip(self._earlier_taps, taps, strict=True):
            self.loaded_model.runner.taps[layer][:rows] = tap
        return hidden

    def _with_taps(self, hidden: Tensor) -> Tensor:
        taps = [self.loaded_model.runner.taps[layer][: len(hidden)] for layer in self._taps]
        return torch.cat([hidden, *taps]) if taps else hidden

    def read_features(self, command: ReadFeatures) -> Features:
        """Another thread may call this while runs are queued, since none of those writes a finished position."""
        store = self.loaded_model.features
        assert store is not None
        with computing_on(self.device.torch_device):
            return Features(_bytes_of(Download(store.read(upload(array("i", command.slots), store.device)))))

    def launch(self, command: Launchable, arrival: Arrival | None = None) -> Pending | None:
        """Queues a command's work on the device. A masked run has no answer until its `MasksFor` is launched."""
        with computing_on(self.device.torch_device):
            match command:
                case Run():
                    return self._run(self._after_the_verdict(command) if command.followers else command, arrival)
                case MasksFor():  # A run that settled to no rows has been answered already.
                    finish = self._awaiting_masks.pop(command.ticket, None)
                    return finish(command.masks) if finish else None
                case Draft():
                    return self._draft(command)
                case Round():
                    return self._round(command)
                case ProfileRun():
                    return self._profile(command)
                case LoadInPlace():  # The weights are overwritten after all earlier work on the device.
                    with watchdog.within(watchdog.START_SECONDS):
                        self.loaded_model.load_in_place(command.changed)
                    return LoadedInPlace

    def _watch(self, rows: int) -> object:
        """Tells the watchdog that work on that many rows begins, and returns the key for `_wait`."""
        seconds: float = watchdog.START_SECONDS
        if recent := list(self._row_seconds):
            # A peer may first have to wait for its DMA process to be replaced.
            waiting = 3 * self._patience if self._spec.host_tokens else self._patience
            seconds = waiting + _SLOWDOWN_ALLOWED * self._spec.stages * max(1, rows) * max(recent)
        watchdog.begin(key := object(), seconds)
        return key

    def _wait(self, key: object, stopwatch: Stopwatch, rows: int) -> Times:
        """Waits for watched work. Its time sets the limit for later work, unless `rows` is 0."""
        times = stopwatch.times()
        watchdog.end(key)
        if rows:
            _, seconds, _ = times
            self._row_seconds.append(seconds / rows)
        return times

    def _shared_samples(self) -> Tensor | None:
        """The last run's tokens. All shards go on from the first one's."""
        own = self._last_samples
        if own is None or not len(own):
            return None
        return self._groups.shards.from_first(own) if self._groups.shards else own

    def _after_the_verdict(self, run: Run) -> Run:
        """Waits for the run before, and completes this one from its tokens, with no word from the engine."""
        assert self._last_run is not None
        last, stopwatch = self._last_run
        key = self._watch(_rows_of(last))
        tokens = self._shared_samples()
        assert tokens is not None
        verdict = tokens.tolist()
        self._wait(key, stopwatch, rows=0)
        return run.after(last.chunks, verdict)

    def _run(self, run: Run, arrival: Arrival | None) -> Pending | None:
        """Launches the forward. Sampling follows at once, or when the run's masks have come."""
        model = self.loaded_model
        groups = self._groups
        assert model.copier or not run.swaps
        swaps = model.copier.copy_in_order(run.swaps) if model.copier and run.swaps else []
        rows = _rows_of(run)
        key = self._watch(rows)
        received = self._received(arrival, rows) if arrival else None
        stopwatch = self.device.stopwatch()
        self._last_run = run, stopwatch
        last_samples = self._shared_samples() if run.follows else None
        hidden = model.runner.forward(run.chunks, last_samples, received) if run.chunks else None

        def finish(masks: Masks | None) -> Pending:
            samples = early_drafts = tapped = None
            if hidden is not None:
                if groups.next:  # The transfer starts before the adapter runs, so that the two overlap.
                    groups.next.send(self._with_taps(hidden))
                else:
                    samples = model.runner.sample(hidden, run.chunks, last_samples, masks).send()
                    self._last_samples = samples.tokens
                if model.adapter:
                    early_drafts = model.adapter.draft(run.chunks, hidden)
                if model.tap is not None and self._reports:
                    tapped = Download(model.tap[:rows].clone())
            stopwatch.mark()

            def answer() -> Ran:
                times = self._wait(key, stopwatch, rows)
                ran = Ran(run.ticket, self._stage, *times, sum(each.dma_restarts for each in swaps), swaps)
                if self._spec.traced:
                    ran = ran._replace(spans=stopwatch.transfers)
                if not self._reports:
                    return ran
                return ran._replace(
                    sampled=samples.read() if samples else ran.sampled,
                    early_drafts=early_drafts() if early_drafts else ran.early_drafts,
                    tapped=_bytes_of(tapped) if tapped else b"",
                )

            return answer

        if run.masked and run.chunks and not groups.next:
            self._awaiting_masks[run.ticket] = finish
            return None
        return finish(None)

    def _draft(self, command: Draft) -> Pending:
        assert self.loaded_model.drafter is not None
        drafting = command.drafting
        rows = sum(len(chunk.tokens) for chunk in drafting.chunks) + sum(drafting.depths)
        key = self._watch(rows)
        stopwatch = self.device.stopwatch()
        drafts = self.loaded_model.drafter.draft(drafting)
        stopwatch.mark()
        return lambda: Drafted(command.ticket, *self._wait(key, stopwatch, rows), drafts())

    def _round(self, command: Round) -> Pending:
        """Launches a whole round. Only a rank in its engine's process has rounds, and no watchdog runs there."""
        assert self.loaded_model.rounds is not None
        stopwatch = self.device.stopwatch()
        results = self.loaded_model.rounds.launch(*command)
        stopwatch.mark()
        return lambda: Verified(*stopwatch.times(), results())

    def _profile(self, command: ProfileRun) -> Pending:
        """Times a forward and its sampling on made-up rows. A rank that lacks the model in question does nothing."""
        model = self.loaded_model
        key = self._watch(command.rows)
        runner = (model.drafter and model.drafter.runner) if command.draft else model.runner
        chunks = runner.scratch_batch(command.rows, self._spec.limits.max_num_seqs, command.context) if runner else []
        hidden = runner.scratch_hidden(command.rows) if runner and self._groups.previous else None
        stopwatch = self.device.stopwatch()
        if runner:
            hidden = runner.forward(chunks, hidden=hidden)
            if runner.stage.final_norm is not None:
                runner.sample(hidden, chunks, with_probabilities=command.draft)
            if model.adapter:
                model.adapter.draft(chunks, hidden)
        stopwatch.mark()
        typical_rows = 0 if command.draft else command.rows  # A drafter's time says nothing of the target's.
        return lambda: Ran(command.ticket, self._stage, *self._wait(key, stopwatch, typical_rows))

    def close(self) -> None:
        if self.loaded_model.copier:
            self.loaded_model.copier.close()
        del self.loaded_model, self._last_samples, self._last_run, self._awaiting_masks
        with computing_on(self.device.torch_device):
            self.device.release_memory()
