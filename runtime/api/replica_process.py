"""A replica's process: one engine of any layout, driven by messages from the front."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from runtime.api.engines import ReplicaSpec, start_replica
from runtime.api.text.structured.compiler import Compiler
from runtime.api.text.tokenizer import Tokenizer
from runtime.engine.data_parallel.messages import Drop, Mirror, Progress, Ready, Span, Take
from runtime.engine.protocol import Engine
from runtime.engine.trace import Trace
from runtime.executor.commands import LoadedInPlace, LoadInPlace
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.control import Stop
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.remote import UpdatePiece, with_own_files
from runtime.garbage import collect_garbage_rarely
from runtime.sequences.constraints import Constraint
from runtime.sequences.sequence import Sequence

_IDLE_SECONDS = 1  # between looks at its own children
_COMPILING_SECONDS = 0.002  # between looks at the grammars that are being compiled


class ForwardedTrace(Trace):
    def __init__(self, recording: bool) -> None:
        super().__init__()
        self.recording = recording
        self.spans: list[Span] = []

    def span(self, track: str, name: str, start: float, seconds: float, **details: int) -> None:
        if self.recording:
            self.spans.append(Span(track, name, start, seconds, details))


class ReplicaServer:
    def __init__(self, line: Line, engine: Engine, trace: ForwardedTrace, compiler: Compiler) -> None:
        self._line, self._engine, self._trace, self._compiler = line, engine, trace, compiler
        self._compiling: dict[int, tuple[Take, Future[Constraint]]] = {}  # on other threads, so that steps go on
        self._threads = ThreadPoolExecutor()
        self._by_number: dict[int, Mirror] = {}
        self._by_sequence: dict[Sequence, Mirror] = {}

    @property
    def busy(self) -> bool:
        return bool(self._by_number)

    @property
    def idle_seconds(self) -> float:
        return _COMPILING_SECONDS if self._compiling else _IDLE_SECONDS

    def handle(self, record: Take | Drop | LoadInPlace) -> None:
        if isinstance(record, LoadInPlace):
            self._engine.renew(record.changed)
            self._line.send(LoadedInPlace())
        elif isinstance(record, Drop):
            self._drop(record.number)
        elif record.constraint:
            self._compiling[record.number] = record, self._threads.submit(self._compiler.constraint, record.constraint)
        else:
            self._take(Mirror(record))

    def step(self) -> None:
        for number in [number for number, (_, compiled) in self._compiling.items() if compiled.done()]:
            take, compiled = self._compiling.pop(number)
            self._take(Mirror(take, compiled.result()))  # the front has compiled the same, so it does not fail
        self._report(self._engine.step())

    def _take(self, mirror: Mirror) -> None:
        sequence, capacity = mirror.sequence, self._engine.capacity
        self._by_number[mirror.number] = self._by_sequence[sequence] = mirror
        if sequence.max_len - 1 <= capacity:
            self._engine.add(sequence)
        else:  # a replacement has found less memory free than the first did
            sequence.finish_reason = "error"
            sequence.stop_reason = f"the request needs KV for {sequence.max_len - 1} tokens, and {capacity} now fit"
            self._report([sequence])

    def _drop(self, number: int) -> None:
        self._compiling.pop(number, None)
        if mirror := self._by_number.pop(number, None):  # or else it has just finished
            del self._by_sequence[mirror.sequence]
            self._engine.remove(mirror.sequence)

    def _report(self, advanced: list[Sequence]) -> None:
        if not advanced:
            return
        mirrors = [self._by_sequence[sequence] for sequence in dict.fromkeys(advanced)]
        updates = [mirror.update() for mirror in mirrors]
        self._line.send(Progress(updates, self._engine.stats, self._trace.spans, self._engine.kv_usage))
        self._trace.spans = []
        for mirror in mirrors:
            if mirror.sequence.finish_reason:
                del self._by_number[mirror.number], self._by_sequence[mirror.sequence]


def serve(line: Line, spec: ReplicaSpec) -> None:
    if not isinstance(line, Mailbox):  # torchrun started this process
        config = with_own_files(spec.config)
        spec = spec._replace(config=config, draft=spec.draft and with_own_files(spec.draft, config.updates_fd))

    def load_tokenizer() -> Tokenizer | None:
        return Tokenizer.from_json(spec.tokenizer, spec.config.context) if spec.tokenizer else None

    trace = ForwardedTrace(spec.traced)
    with closing(start_replica(spec, trace)) as engine:
        collect_garbage_rarely()
        line.send(Ready(engine.capacity, engine.concurrency, engine.description))
        server = ReplicaServer(line, engine, trace, Compiler(load_tokenizer))
        while True:
            for record in line.receive():
                if isinstance(record, Stop):
                    return
                if isinstance(record, UpdatePiece):
                    record.write(spec.config)
                else:
                    server.handle(record)
            if server.busy or not readable([line], server.idle_seconds):
                server.step()
