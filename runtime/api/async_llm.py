"""The asyncio interface."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Self

from runtime.api.engine_thread import EngineThread, Event
from runtime.api.frontend import Frontend, Prompt
from runtime.api.outputs import RequestOutput
from runtime.api.request import Request
from runtime.errors import EngineError
from runtime.engine.options import EngineOptions
from runtime.engine.params import SamplingParams


def _put_all(events: list[tuple[asyncio.Queue[Event], Event]]) -> None:
    for inbox, event in events:
        inbox.put_nowait(event)


class AsyncLLM:
    """A model for many concurrent callers. Keywords are the engine options.

    The constructor loads the model, and blocks while it does. After that nothing blocks the event loop.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineOptions.from_keywords(model=model, **options))
        self._readers: dict[Request, tuple[asyncio.AbstractEventLoop, asyncio.Queue[Event]]] = {}
        self._thread = EngineThread(self._frontend, self._deliver)

    @property
    def default_sampling_params(self) -> SamplingParams:
        return self._frontend.default_params

    @property
    def failure(self) -> EngineError | None:
        """Why the engine has stopped, or None while it runs."""
        return self._thread.failure

    def _deliver(self, events: list[tuple[Request, Event]]) -> None:
        """On the engine's thread: wakes each event loop once a step, however many streams it has."""
        by_loop = defaultdict(list)
        for request, event in events:
            if reader := self._readers.get(request):
                by_loop[reader[0]].append((reader[1], event))
        for loop, its_events in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed, and its readers with it
                loop.call_soon_threadsafe(_put_all, its_events)

    async def _updates(
        self, prompt: Prompt, params: SamplingParams | None, request_id: str | None, stream: bool
    ) -> AsyncGenerator[RequestOutput]:
        request = await asyncio.to_thread(self._frontend.prepare, prompt, params, request_id)
        inbox: asyncio.Queue[Event] = asyncio.Queue()  # unbounded, so a slow reader stalls nobody
        self._readers[request] = asyncio.get_running_loop(), inbox
        try:
            self._thread.submit(request, stream)
            while True:
                event = await inbox.get()
                if isinstance(event, EngineError):
                    raise EngineError(str(event))
                yield event
                if event.finished:
                    return
        finally:
            del self._readers[request]
            self._thread.abort(request)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        """Updates that each hold only what is new. Cancelling the task or closing the stream aborts the request."""
        return self._updates(prompt, sampling_params, request_id, stream=True)

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> RequestOutput:
        async with aclosing(self._updates(prompt, sampling_params, request_id, stream=False)) as updates:
            return await anext(updates)

    async def abort(self, request_id: str) -> None:
        """The request's reader gets a last update, with `finish_reason` abort. An unknown id is ignored."""
        if request := self._thread.find(request_id):
            self._thread.abort(request)

    def stats(self) -> dict[str, Any]:
        return self._frontend.stats()

    async def close(self) -> None:
        """Frees the model. Unfinished requests get an EngineError."""
        await asyncio.to_thread(self._thread.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
