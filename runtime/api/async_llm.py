"""The asyncio interface."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from runtime.api.engine_thread import EngineThread, Event
from runtime.api.intake import Prompt
from runtime.api.metrics import Metric
from runtime.api.outputs import RequestOutput
from runtime.api.request import Request
from runtime.checks import shown
from runtime.engine.config.options import EngineOptions
from runtime.errors import EngineError, check_not_forked
from runtime.model.sampling.params import SamplingParams

_GRAMMAR_THREADS = 32  # These threads prepare the requests that have a grammar to compile.


@dataclass(eq=False)
class _Listener:
    """One caller's wait for its requests. The inbox is unbounded, so a slow listener stalls nobody."""

    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    inbox: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    aborted: bool = False


def _put_all(events: list[tuple[_Listener, Event]]) -> None:
    for listener, event in events:
        listener.inbox.put_nowait(event)


def _deliver(events: list[tuple[_Listener, Event]]) -> None:
    """Wakes each event loop once a step, however many streams it has. The engine's thread calls this."""
    by_loop = defaultdict(list)
    for listener, event in events:
        by_loop[listener.loop].append((listener, event))
    for loop, its_events in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, and its listeners with it.
            loop.call_soon_threadsafe(_put_all, its_events)


def _may_have_grammar(prompts: Sequence[Prompt], params: SamplingParams | None) -> bool:
    has_tools = any(isinstance(prompt, Mapping) and prompt.get("tools") for prompt in prompts)
    return has_tools or bool(getattr(params, "structured_outputs", None))


class AsyncLLM:
    """A model for many concurrent callers. Keywords are the engine options.

    The constructor loads the model, and blocks while it does. After that nothing blocks the event loop.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        # A listener is here before its prompt is tokenised, so that no abort is missed.
        self._listeners_by_id: dict[str, _Listener] = {}
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS)  # Slow grammars must not fill the loop's threads.
        # The HTTP server reads the frontend through this thread. Neither is part of the public surface.
        self.engine_thread = EngineThread(EngineOptions.from_keywords(model=model, **options), _deliver)
        self._frontend = self.engine_thread.frontend

    @property
    def default_sampling_params(self) -> SamplingParams:
        return self._frontend.intake.default_params.clone()

    @property
    def failure(self) -> EngineError | None:
        """Why the engine has stopped, or None while it runs."""
        return self.engine_thread.failure

    async def _updates(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | None,
        request_id: str | None,
        stream: bool,
        priority: int | None = None,
    ) -> AsyncGenerator[tuple[int, RequestOutput]]:
        """Runs the prompts, and yields each update with its prompt's position. Closing it aborts what still runs."""

        def prepare() -> list[Request]:
            return [
                self._frontend.intake.prepare(prompt, params, request_id, caller=listener, priority=priority)
                for prompt in prompts
            ]

        check_not_forked(self.engine_thread.owner)
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise ValueError(f"prompts must be a list, not {shown(prompts)}")
        params = params.clone() if isinstance(params, SamplingParams) else params  # The caller may change its own.
        listener = _Listener()
        threads = self._grammar_threads if _may_have_grammar(prompts, params) else None
        requests: list[Request] = []
        owns_the_id = isinstance(request_id, str) and self._listeners_by_id.setdefault(request_id, listener) is listener
        try:
            requests = await listener.loop.run_in_executor(threads, prepare)
            for request in requests:
                self.engine_thread.submit(request, listener, stream)
                if listener.aborted:
                    self.engine_thread.abort(request)
            positions = {request.id: position for position, request in enumerate(requests)}
            while positions:
                event = await listener.inbox.get()
                if isinstance(event, EngineError):
                    raise EngineError(str(event))
                position = positions.pop(event.request_id) if event.finished else positions[event.request_id]
                yield position, event
        finally:
            if owns_the_id:
                del self._listeners_by_id[str(request_id)]
            for request in requests:
                self.engine_thread.abort(request)

    async def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yields only what is new in each update. Cancelling the task or closing the stream aborts the request."""
        updates = self._updates([prompt], sampling_params, request_id, stream=True, priority=priority)
        async with aclosing(updates):
            async for _, update in updates:
                yield update

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int | None = None,
    ) -> RequestOutput:
        """Returns the finished request's whole output. Cancelling the task aborts the request."""
        updates = self._updates([prompt], sampling_params, request_id, stream=False, priority=priority)
        (result,) = [update async for _, update in updates]
        return result

    def stream_many(
        self, prompts: Sequence[Prompt], sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[tuple[int, RequestOutput]]:
        """Yields several prompts' updates, each with its prompt's position. If any prompt is unusable, none is run."""
        return self._updates(prompts, sampling_params, None, stream=True)

    async def generate_many(
        self, prompts: Sequence[Prompt], sampling_params: SamplingParams | None = None
    ) -> list[RequestOutput]:
        """Returns one result for each prompt, in order. If any prompt is unusable, none is run."""
        updates = self._updates(prompts, sampling_params, None, stream=False)
        results = {position: result async for position, result in updates}
        return [results[position] for position in sorted(results)]

    async def abort(self, request_id: str) -> None:
        """Ends a request, whose last update has `finish_reason` abort. An unknown id is ignored."""
        if listener := self._listeners_by_id.get(request_id):
            listener.aborted = True
        if request := self.engine_thread.find(request_id):
            self.engine_thread.abort(request)

    def stats(self) -> dict[str, Any]:
        return self._frontend.stats()

    def get_metrics(self) -> list[Metric]:
        return self._frontend.metrics()

    async def close(self) -> None:
        """Frees the model. Unfinished requests get an EngineError."""
        await asyncio.to_thread(self.engine_thread.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
