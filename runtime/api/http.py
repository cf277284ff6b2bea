"""OpenAI's HTTP interface over an `AsyncLLM`."""

import asyncio
import hmac
import json
import logging
import os
import signal
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import psutil
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.api import openai
from runtime.api.async_llm import AsyncLLM
from runtime.api.nesting import TOO_DEEP, nests_too_deeply
from runtime.api.outputs import RequestOutput, failure_of
from runtime.engine.params import SamplingParams, shown
from runtime.errors import EngineError

logger = logging.getLogger(__name__)

_OPEN_PATHS = ("/health", "/metrics")
_LEAST_OPEN_ENDED_TOKENS = 256  # a chat with no max_tokens is refused, not cut shorter than this
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _Refusal(Exception):
    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def _describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that report a failure."""
    if isinstance(error, _Refusal):
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return error.status, openai.error_body(str(error), kind, error.code)
    if isinstance(error, web.HTTPException):
        return error.status, openai.error_body(error.text or error.reason)
    if isinstance(error, ValueError):
        return 400, openai.error_body(str(error))
    if isinstance(error, EngineError):
        return 503, openai.error_body(str(error), "server_error")
    logger.error("a request failed", exc_info=error)
    return 500, openai.error_body("the server failed; its log has the cause", "server_error")


class _Metrics(Collector):
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self.registry = registry = CollectorRegistry()  # its own, so that servers can share a process
        registry.register(self)
        self.responses = Counter("outrider_http_responses", "Responses by status", ["status"], registry=registry)
        self.sequences = Gauge("outrider_sequences_in_flight", "Sequences waiting or running", registry=registry)
        self._first_token, self._duration = (
            Histogram(
                f"outrider_{name}_seconds", f"From a prompt's arrival to {end}", buckets=_SECONDS, registry=registry
            )
            for name, end in (("time_to_first_token", "its first token"), ("request_duration", "its last token"))
        )

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        for name, value in self._llm.stats().items():
            if name in ("busy_share", "emulated"):
                yield GaugeMetricFamily(f"outrider_{name}", f"The engine's {name}", value)
            elif name != "elapsed_s":
                yield CounterMetricFamily(f"outrider_{name}", f"The engine's count of {name}", value)

    def observe(self, finished: RequestOutput) -> None:
        times = finished.metrics
        if times.first_token_time and times.finished_time:
            self._first_token.observe(times.first_token_time - times.arrival_time)
            self._duration.observe(times.finished_time - times.arrival_time)


def _server_events(*bodies: dict[str, Any]) -> bytes:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies).encode()


async def _read_json(request: web.Request) -> Any:
    try:
        body = json.loads(await request.read())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (ValueError, web.RequestPayloadError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if nests_too_deeply(body):
        raise ValueError(TOO_DEEP)
    return body


def _raise_if_failed(result: RequestOutput) -> None:
    if cause := failure_of(result):
        raise _Refusal(500, cause, "generation_failed")


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    sequences: int  # in the queue: a call counts as its prompts times `n`, until it has been answered
    logprobs: int  # in one call's reply


def _exit_now(received: signal.Signals) -> NoReturn:
    for worker in psutil.Process().children(recursive=True):  # one that is stopped would not see this process end
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    os._exit(128 + received)


class Server:
    def __init__(self, llm: AsyncLLM, model: str, api_key: str | None, limits: Limits) -> None:
        self._llm, self._frontend, self._model, self._api_key = llm, llm._frontend, model, api_key
        self._max_sequences, self._max_logprobs, self._sequences = limits.sequences, limits.logprobs, 0
        self._metrics, self._started = _Metrics(llm), int(time.time())
        self._metrics.sequences.set_function(lambda: self._sequences)
        self._app = web.Application(middlewares=[self._guard], client_max_size=limits.body_bytes)
        self._app.add_routes(
            [
                web.post(openai.COMPLETION_URL, self._complete),
                web.post(openai.CHAT_URL, self._complete),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{name:.+}", self._get_model),
                web.get("/health", self._health),
                web.get("/metrics", self._report_metrics),
            ]
        )

    async def run(self, listener: socket.socket, drain_seconds: float) -> signal.Signals:
        """Serves until SIGTERM or SIGINT, lets the calls in flight finish, closes the engine and returns the signal."""
        signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        # A disconnect cancels the handler, and that aborts its requests.
        runner = web.AppRunner(self._app, handler_cancellation=True, shutdown_timeout=drain_seconds + 1)
        impatient = None
        try:
            await runner.setup()
            site = web.SockSite(runner, listener, backlog=socket.SOMAXCONN)
            await site.start()
            logger.info("serving %s at %s", self._model, site.name)
            received = await signals.get()
            logger.info("draining for up to %g s; another signal stops at once", drain_seconds)
            drained, impatient = asyncio.create_task(runner.cleanup()), asyncio.create_task(signals.get())
            await asyncio.wait([drained, impatient], timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            closed = asyncio.create_task(self._llm.close())
            await asyncio.wait([closed, impatient or closed], return_when=asyncio.FIRST_COMPLETED)
        if not (await asyncio.wait([closed], timeout=1))[0]:  # the engine is in a long step, or waits for a worker
            _exit_now(received)
        await asyncio.wait([drained], timeout=1)  # for the calls that were cut off to send their error
        return received

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_key(request)
            response = await handler(request)
        except Exception as error:
            status, body = _describe(error)
            response = web.json_response(body, status=status)
        self._metrics.responses.labels(response.status).inc()
        return response

    def _check_key(self, request: web.Request) -> None:
        if self._api_key is None or request.path in _OPEN_PATHS:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        given, wanted = (each.encode(errors="surrogateescape") for each in (key, self._api_key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, wanted):
            raise _Refusal(401, "the API key is missing or wrong", "invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise _Refusal(404, f"the model {shown(name)} is not served here; {self._model} is", "model_not_found")

    @contextmanager
    def _place_in_queue(self, sequences: int) -> Iterator[None]:
        if sequences > self._max_sequences:
            raise ValueError(f"the call asks for {sequences} sequences; the limit is {self._max_sequences}")
        if self._sequences + sequences > self._max_sequences:
            raise _Refusal(429, f"the queue of {self._max_sequences} sequences is full; try again", "queue_full")
        self._sequences += sequences
        try:
            yield
        finally:
            self._sequences -= sequences

    def _params(self, call: openai.Call) -> SamplingParams:
        defaults = self._frontend.openai_chat_params if call.chat else self._frontend.default_params
        params = replace(defaults, **call.sampling)
        if params.logprobs is None:
            return params
        each_token, context = len(call.prompts) * params.n * (params.logprobs + 1), self._frontend.config.context
        affordable, wanted = self._max_logprobs // each_token, min(params.max_tokens or context, context)
        if wanted <= affordable:
            return params
        if params.max_tokens is None and affordable >= max(_LEAST_OPEN_ENDED_TOKENS, params.min_tokens):
            return replace(params, max_tokens=affordable)
        raise ValueError(
            f"the call could return {wanted * each_token:,} logprobs, and the limit is {self._max_logprobs:,}; "
            "lower max_tokens, n or the number of logprobs"
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        call = openai.parse_call(request.path, await _read_json(request))
        self._check_model(call.model)
        params = self._params(call)
        reply = openai.Reply(call, uuid.uuid4().hex, self._model, int(time.time()), self._llm._frontend.emulated)
        with self._place_in_queue(len(call.prompts) * params.n):
            if call.stream:
                return await self._stream(request, call, params, reply)
            results = await self._llm.generate_many(call.prompts, params)
        for result in results:
            _raise_if_failed(result)
            self._metrics.observe(result)
        return web.json_response(reply.whole(results, sum(result.num_cached_tokens for result in results)))

    async def _stream(
        self, request: web.Request, call: openai.Call, params: SamplingParams, reply: openai.Reply
    ) -> web.StreamResponse:
        """The headers wait for the first update, so that a failure before it has a status of its own."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        prompt_tokens = new_tokens = cached_tokens = 0
        with suppress(ConnectionError):  # the client has gone
            try:
                async with aclosing(self._llm.stream_many(call.prompts, params)) as updates:
                    async for position, update in updates:
                        _raise_if_failed(update)
                        await response.prepare(request)
                        await response.write(_server_events(*reply.chunks(position, update)))
                        new_tokens += sum(len(output.token_ids) for output in update.outputs)
                        if update.finished:
                            prompt_tokens += len(update.prompt_token_ids)
                            cached_tokens += update.num_cached_tokens
                            self._metrics.observe(update)
                counts = openai.usage(prompt_tokens, new_tokens, cached_tokens)
                closing = [reply.body([], counts)] if call.stream_usage else []
            except (EngineError, _Refusal) as error:
                if not response.prepared:
                    raise
                closing = [_describe(error)[1]]
            await response.write_eof(_server_events(*closing) + b"data: [DONE]\n\n")
        return response

    def _model_card(self) -> dict[str, Any]:
        return {"id": self._model, "object": "model", "created": self._started, "owned_by": "outrider"}

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model_card()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return web.json_response(self._model_card())

    async def _health(self, request: web.Request) -> web.Response:
        if failure := self._llm.failure:
            raise EngineError(str(failure))
        return web.json_response({"status": "ok"})

    async def _report_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), content_type="text/plain; version=0.0.4")
