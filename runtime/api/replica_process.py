"""A replica's process: one engine of any layout, driven by messages from the frontend's process."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import cast

from runtime.api.engines import ReplicaSpec, start_replica
from runtime.api.text.structured.compiler import Compiler
from runtime.api.text.tokenizer import Tokenizer
from runtime.engine.data_parallel.messages import AddSequence, Progress, Ready, RemoveSequence, ReplicaSequence, Span
from runtime.engine.protocol import Engine
from runtime.engine.trace import Trace
from runtime.executor.commands import LoadedInPlace, LoadInPlace
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.control import Stop
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.remote import UpdatePiece, with_own_files
from runtime.garbage import collect_garbage_rarely
from runtime.sequences.constraints import Constraint

_IDLE_SECONDS = 1  # how often an idle replica checks its own child processes
_COMPILING_SECONDS = 0.002  # how often it checks the grammars that are being compiled


class ForwardedTrace(Trace):
    """Keeps spans for the frontend's process, which writes the file."""

    def __init__(self, recording: bool) -> None:
        super().__init__()
        self.recording = recording
        self.spans: list[Span] = []

    def span(self, track: str, name: str, start: float, seconds: float, **details: int) -> None:
        if self.recording:
            self.spans.append((track, name, start, seconds, details))


class ReplicaServer:
    """Carries out the frontend's messages on one engine, and sends back what each step adds to the sequences."""

    def __init__(self, line: Line, engine: Engine, trace: ForwardedTrace, compiler: Compiler) -> None:
        self._line = line
        self._engine = engine
        self._trace = trace
        self._compiler = compiler
        self._threads = ThreadPoolExecutor()  # Grammars are compiled on these, so that steps go on.
        self._compiling: dict[int, tuple[ReplicaSequence, Future[Constraint]]] = {}
        self.running: dict[int, ReplicaSequence] = {}

    @property
    def idle_seconds(self) -> float:
        return _COMPILING_SECONDS if self._compiling else _IDLE_SECONDS

    def handle(self, record: AddSequence | RemoveSequence | LoadInPlace) -> None:
        if isinstance(record, LoadInPlace):
            self._engine.renew(record.changed)
            self._line.send(LoadedInPlace())
        elif isinstance(record, RemoveSequence):
            self._compiling.pop(record.id, None)
            if sequence := self.running.pop(record.id, None):  # It may have just finished.
                self._engine.remove(sequence)
        elif record.constraint:
            compiled = self._threads.submit(self._compiler.constraint, record.constraint)
            self._compiling[record.id] = ReplicaSequence(record), compiled
        else:
            self._add(ReplicaSequence(record))

    def step(self) -> None:
        """Adds the sequences whose grammars have been compiled, and runs one engine step."""
        for sequence, compiled in list(self._compiling.values()):
            if compiled.done():
                del self._compiling[sequence.id]
                sequence.constraint = compiled.result()  # The frontend has compiled the same, so this cannot fail.
                self._add(sequence)
        if advanced := self._engine.step():
            self._report(cast("list[ReplicaSequence]", advanced))

    def _add(self, sequence: ReplicaSequence) -> None:
        capacity = self._engine.capacity
        self.running[sequence.id] = sequence
        if sequence.max_len - 1 <= capacity:
            self._engine.add(sequence)
        else:  # This replica replaces one that found more memory free.
            sequence.finish_reason = "error"
            sequence.stop_reason = f"the request needs KV for {sequence.max_len - 1} tokens, and {capacity} now fit"
            self._report([sequence])

    def _report(self, advanced: list[ReplicaSequence]) -> None:
        updates = [sequence.take_update() for sequence in dict.fromkeys(advanced)]
        self._line.send(Progress(updates, self._engine.stats, self._trace.spans, self._engine.kv_usage))
        self._trace.spans = []
        for update in updates:
            if update.finish_reason:
                del self.running[update.id]


def serve(line: Line, spec: ReplicaSpec) -> None:
    """The entry point of the process: starts the engine, and serves it until the frontend sends `Stop`."""
    if not isinstance(line, Mailbox):  # torchrun started this process, so it has inherited no files.
        config = with_own_files(spec.config)
        spec = spec._replace(config=config, draft=spec.draft and with_own_files(spec.draft, config.updates_fd))

    def load_tokenizer() -> Tokenizer | None:
        return Tokenizer.from_json(spec.tokenizer, spec.config.context) if spec.tokenizer else None

    trace = ForwardedTrace(spec.traced)
    with closing(start_replica(spec, trace)) as engine:
        collect_garbage_rarely()
        line.send(Ready(engine.capacity, engine.kv_tokens, engine.concurrency, engine.description))
        server = ReplicaServer(line, engine, trace, Compiler(load_tokenizer))
        while True:
            for record in line.receive():
                if isinstance(record, Stop):
                    return
                if isinstance(record, UpdatePiece):
                    record.write(spec.config)
                else:
                    server.handle(record)
            if server.running or not readable([line], server.idle_seconds):
                server.step()
