"""OpenAI's and Anthropic's HTTP interfaces over an `AsyncLLM`."""

import asyncio
import json
import logging
import os
import signal
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import psutil
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from runtime.api.async_llm import AsyncLLM
from runtime.api.frontend import Frontend
from runtime.api.server import call_log
from runtime.api.server.access import check_key, check_origin
from runtime.api.server.anthropic.calls import count_tokens
from runtime.api.server.apis import CHAT, MESSAGES, OPENAI_APIS, Api
from runtime.api.server.failures import Failure, raise_if_failed
from runtime.api.server.metrics import Metrics
from runtime.api.server.openai.calls import Body, Call, fields_of
from runtime.api.server.openai.tokenizing import detokenize, tokenize
from runtime.api.server.reply import Reply
from runtime.api.text.json_values import TOO_DEEP, Json, check_nesting
from runtime.checks import shown
from runtime.errors import ContextLengthError, EngineError
from runtime.model.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

_PATHS_WITHOUT_KEY = ("/health", "/metrics")
_LEAST_OPEN_ENDED_TOKENS = 256  # A chat with no max_tokens is refused sooner than it is cut shorter than this.


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, web.HTTPException):
        return Failure(error.status, error.text or error.reason)
    if isinstance(error, ValueError):
        return Failure(400, str(error), error.code if isinstance(error, ContextLengthError) else None)
    if isinstance(error, EngineError):
        return Failure(503, str(error))
    logger.error("a request failed", exc_info=error)
    return Failure(500, "the server failed; its log has the cause")


def _report(error: Exception) -> Failure:
    """The failure that an error stands for. It is logged too, since many clients show only the status."""
    failure = _as_failure(error)
    call_log.note_failure(failure)
    return failure


def _error_response(request: web.Request, failure: Failure) -> web.Response:
    """A failure in the form that the caller expects. Anthropic's clients name their version on every route."""
    is_anthropics = request.path.startswith(MESSAGES.url) or "Anthropic-Version" in request.headers
    api = MESSAGES if is_anthropics else CHAT
    return web.json_response(api.reply.error_body(failure), status=failure.status)


def _server_events(events: list[Json]) -> bytes:
    """Encodes server-sent events. One that has a `type` is also named by it."""
    text = ""
    for event in events:
        if "type" in event:
            text += f"event: {event['type']}\n"
        text += f"data: {json.dumps(event)}\n\n"
    return text.encode()


async def _read_json(request: web.Request) -> Any:
    try:
        body = json.loads(await request.read())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (ValueError, web.RequestPayloadError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    check_nesting(body)
    return body


@dataclass(frozen=True)
class CallLimits:
    body_bytes: int
    sequences: int  # the size of the queue, in which a call counts as its prompts times `n` until it is answered
    logprobs: int  # the most in one call's reply


def _exit_now(received: signal.Signals) -> NoReturn:
    for worker in psutil.Process().children(recursive=True):  # A stopped worker would not see this process end.
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    os._exit(128 + received)


class Server:
    def __init__(self, llm: AsyncLLM, model: str, api_key: str | None, limits: CallLimits) -> None:
        self._llm = llm
        self._frontend = llm.engine_thread.frontend
        self._model = model
        self._api_key = api_key
        self._limits = limits
        self._sequences_in_flight = 0
        self._metrics = Metrics(self._frontend, model)
        self._started = int(time.time())
        self._metrics.sequences.set_function(lambda: self._sequences_in_flight)
        self._app = web.Application(middlewares=[self._guard], client_max_size=limits.body_bytes)
        call_log.install(self._app)
        self._app.add_routes(
            [
                *(web.post(api.url, partial(self._generate, api)) for api in (*OPENAI_APIS, MESSAGES)),
                web.post(f"{MESSAGES.url}/count_tokens", partial(self._convert, count_tokens)),
                web.post("/tokenize", partial(self._convert, tokenize)),
                web.post("/detokenize", partial(self._convert, detokenize)),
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
        second_signal = None
        try:
            await runner.setup()
            site = web.SockSite(runner, listener, backlog=socket.SOMAXCONN)
            await site.start()
            logger.info("serving %s at %s", self._model, site.name)
            received = await signals.get()
            logger.info("draining for up to %g s; another signal stops at once", drain_seconds)
            drained = asyncio.create_task(runner.cleanup())
            second_signal = asyncio.create_task(signals.get())
            await asyncio.wait([drained, second_signal], timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            closed = asyncio.create_task(self._llm.close())
            await asyncio.wait([closed, second_signal or closed], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([closed], timeout=1)
        if not closed.done():  # The engine is in a long step, or waits for a worker.
            _exit_now(received)
        await asyncio.wait([drained], timeout=1)  # The calls that were cut off need time to send their error.
        return received

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Admits a call, and turns any failure into a response."""
        try:
            self._admit(request)
            response = await handler(request)
        except Exception as error:
            response = _error_response(request, _report(error))
        self._metrics.responses.labels(response.status).inc()
        return response

    def _admit(self, request: web.Request) -> None:
        if self._api_key is None:
            check_origin(request.headers)
        elif request.path not in _PATHS_WITHOUT_KEY:
            check_key(request.headers, self._api_key)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise Failure(404, f"the model {shown(name)} is not served here; {self._model} is", "model_not_found")

    @contextmanager
    def _place_in_queue(self, sequences: int) -> Iterator[None]:
        """Counts a call's sequences for as long as it runs, or refuses the call if they do not fit."""
        if sequences > self._limits.sequences:
            raise ValueError(f"the call asks for {sequences} sequences; the limit is {self._limits.sequences}")
        if self._sequences_in_flight + sequences > self._limits.sequences:
            raise Failure(429, f"the queue of {self._limits.sequences} sequences is full; try again", "queue_full")
        self._sequences_in_flight += sequences
        try:
            yield
        finally:
            self._sequences_in_flight -= sequences

    async def _params(self, call: Call) -> SamplingParams:
        """The call's sampling parameters. A call that could return too many logprobs is shortened or refused."""
        defaults = self._frontend.intake.openai_chat_params if call.chat else self._frontend.intake.default_params
        params = await asyncio.to_thread(defaults.overridden, **call.sampling)
        for_prompts = 0
        if params.prompt_logprobs is not None:
            prompt_tokens = await asyncio.to_thread(self._count_tokens, call.prompts)
            for_prompts = prompt_tokens * params.n * (params.prompt_logprobs + 1)
        per_token = 0 if params.logprobs is None else len(call.prompts) * params.n * (params.logprobs + 1)
        context = self._frontend.config.context
        most_tokens = context if params.max_tokens is None else min(params.max_tokens, context)
        wanted = for_prompts + per_token * most_tokens
        if wanted <= self._limits.logprobs:
            return params
        affordable_tokens = (self._limits.logprobs - for_prompts) // max(1, per_token)
        if params.max_tokens is None and affordable_tokens >= max(_LEAST_OPEN_ENDED_TOKENS, params.min_tokens):
            return replace(params, max_tokens=affordable_tokens)
        raise ValueError(
            f"the call could return {wanted:,} logprobs, and the limit is {self._limits.logprobs:,}; "
            "lower max_tokens, n or the number of logprobs"
        )

    def _count_tokens(self, prompts: list[dict[str, Any]]) -> int:
        return sum(len(self._frontend.intake.tokenise(prompt).tokens) for prompt in prompts)

    async def _generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        body = await _read_json(request)
        call = await asyncio.to_thread(api.parse, body)  # A long history takes a while.
        frontend = self._frontend
        self._check_model(call.model)
        params = await self._params(call)
        reply = api.reply(call, uuid.uuid4().hex, self._model, frontend.intake.tokenizer, frontend.options.emulated)
        with self._place_in_queue(len(call.prompts) * params.n):
            if call.stream:
                return await self._stream(request, call, params, reply)
            results = await self._llm.generate_many(call.prompts, params)
        for result in results:
            raise_if_failed(result)
        return web.json_response(reply.whole(results, with_cached=True))

    async def _stream(
        self, request: web.Request, call: Call, params: SamplingParams, reply: Reply
    ) -> web.StreamResponse:
        """Streams the reply. The headers wait for the first update, so that an early failure has its own status."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        try:
            async with aclosing(self._llm.stream_many(call.prompts, params)) as updates:
                async for position, update in updates:
                    raise_if_failed(update)
                    await response.prepare(request)
                    await response.write(_server_events(reply.events(position, update)))
            closing = reply.closing_events()
        except ConnectionError:
            call_log.note_disconnect()
            return response
        except Exception as error:
            if not response.prepared:
                raise
            closing = reply.failure_events(_report(error))
        with suppress(ConnectionError):  # The client may have gone.
            await response.write_eof(_server_events(closing) + reply.end_of_stream)
        return response

    async def _convert(self, convert: Callable[[Frontend, Body], dict[str, Any]], request: web.Request) -> web.Response:
        """Answers a call that needs only the tokenizer, and not the engine."""
        given = fields_of(await _read_json(request))
        self._check_model(given.get("model"))
        return web.json_response(await asyncio.to_thread(convert, self._frontend, given))

    def _model_card(self) -> dict[str, Any]:
        card = {"id": self._model, "object": "model", "created": self._started, "owned_by": "outrider"}
        return card | {"max_model_len": self._frontend.config.context}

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
