"""Runs a frontend on its own thread, for callers on any other."""

import atexit
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from runtime.api.frontend import Frontend
from runtime.api.outputs import RequestOutput
from runtime.api.request import Request
from runtime.engine.config.options import EngineOptions
from runtime.errors import EngineError, check_not_forked

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1  # how often an idle engine checks its child processes

Event = RequestOutput | EngineError
Listener = TypeVar("Listener")  # whatever a caller gives with a request, and gets back with each of its events


class _Submitted(NamedTuple, Generic[Listener]):
    request: Request
    listener: Listener
    stream: bool


class EngineThread(Generic[Listener]):
    """Every submitted request ends in exactly one finished output or one error.

    `deliver` is called on the engine's thread with each step's events, and once more when the engine stops. It must
    not block. The model is loaded on that thread too: a second thread that computed would have its own OpenMP team.
    """

    def __init__(self, options: EngineOptions, deliver: Callable[[list[tuple[Listener, Event]]], None]) -> None:
        self._deliver = deliver
        self.owner = os.getpid()
        self.failure: EngineError | None = None
        self._lock = threading.Lock()
        self._live: dict[str, _Submitted[Listener]] = {}  # by request id
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None closes the engine.
        loaded: Future[Frontend] = Future()
        self._thread = threading.Thread(target=self._run, args=(options, loaded), name="outrider-engine", daemon=True)
        self._thread.start()
        try:
            self.frontend = loaded.result()
        except BaseException:  # After a Ctrl-C the load goes on, and its result must be freed.
            self._inbox.put(None)
            raise
        atexit.register(self.close)  # A daemon thread that is cut off in native code can abort the process.

    def __len__(self) -> int:
        """The number of requests that have been submitted and have not had their last event."""
        return len(self._live)

    def submit(self, request: Request, listener: Listener, stream: bool) -> None:
        check_not_forked(self.owner)
        with self._lock:
            if self.failure:
                raise EngineError(str(self.failure))
            if request.id in self._live:
                raise ValueError(f"request id {request.id!r} is already in use")
            self._live[request.id] = _Submitted(request, listener, stream)
            self._inbox.put(partial(self.frontend.submit, request))

    def find(self, request_id: str) -> Request | None:
        submitted = self._live.get(request_id)
        return submitted.request if submitted else None

    def abort(self, request: Request) -> None:
        if request.unfinished:
            self._inbox.put(partial(self.frontend.abort, request))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        atexit.unregister(self.close)

    def _run(self, options: EngineOptions, loaded: Future[Frontend]) -> None:
        # A C host may not ignore SIGPIPE as Python does, and a write to a dead worker must not kill it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            frontend = Frontend(options)
        except BaseException as error:
            loaded.set_exception(error)
        else:
            loaded.set_result(frontend)
            self._serve(frontend)

    def _serve(self, frontend: Frontend) -> None:
        has_children = frontend.options.has_children
        failure = EngineError("the engine is closed")
        try:
            while self._read_inbox(frontend, _IDLE_SECONDS if has_children else None):
                self._report(frontend.step(even_if_idle=has_children))
        except Exception as error:
            logger.exception("the engine failed")
            failure = error if isinstance(error, EngineError) else EngineError(f"the engine failed: {error}")
        with self._lock:
            self.failure = failure
            orphans, self._live = self._live, {}
        self._deliver([(orphan.listener, failure) for orphan in orphans.values()])
        frontend.close()

    def _read_inbox(self, frontend: Frontend, idle_seconds: float | None) -> bool:
        """Does all that callers have asked, and waits for them if the engine is idle. Returns False once closed."""
        with suppress(queue.Empty):
            while action := self._inbox.get(block=not frontend.busy, timeout=idle_seconds):
                action()
            return False
        return True

    def _report(self, changed: list[Request]) -> None:
        events: list[tuple[Listener, Event]] = []
        with self._lock:
            for request in changed:
                _, listener, stream = self._live[request.id]
                if stream or not request.unfinished:
                    events.append((listener, request.output(only_new=stream)))
            # Nothing is forgotten until every output is made, so a failure to make one still reaches every listener.
            for request in changed:
                if not request.unfinished:
                    del self._live[request.id]
                    request.samples.clear()  # Samples refer to their request, and a cycle would wait for the collector.
        if events:
            self._deliver(events)
