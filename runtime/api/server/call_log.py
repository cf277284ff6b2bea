"""Gives each call an id, returns the id in the response's headers, and logs one line under it when the call ends."""

import asyncio
import logging
import re
import uuid
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from runtime.api.flags import printable
from runtime.api.server.failures import Failure
from runtime.checks import shown

logger = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[!-~]{1,128}")  # Visible ASCII cannot break a header or a line of the log.
_ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read the first, and Anthropic's the second.
_ID = web.RequestKey("id", str)
_TROUBLE = web.RequestKey("trouble", str)  # This says why a call did not succeed.


def install(app: web.Application, unlogged_paths: Collection[str]) -> None:
    """Logs the application's calls. A call to one of `unlogged_paths` is logged only if it fails."""

    @web.middleware
    async def log_call(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "")
        request[_ID] = given if _SAFE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"
        try:
            return await handler(request)
        except asyncio.CancelledError:
            note_disconnect(request)
            raise
        finally:
            if _TROUBLE in request:
                _log(logging.WARNING, request, request[_TROUBLE])
            elif request.path not in unlogged_paths:
                _log(logging.INFO, request, "200")

    app.middlewares.insert(0, log_call)
    app.on_response_prepare.append(_return_id)


def note_failure(request: web.Request, failure: Failure) -> None:
    cause = printable(" ".join(failure.message.split()))
    request[_TROUBLE] = f"{failure.status}, {cause}"


def note_disconnect(request: web.Request) -> None:
    request.setdefault(_TROUBLE, "the connection closed before the reply ended")


def _log(level: int, request: web.Request, outcome: str) -> None:
    logger.log(level, "%s %s %s: %s", request[_ID], request.method, shown(request.path), outcome)


async def _return_id(request: web.Request, response: web.StreamResponse) -> None:
    if _ID in request:  # aiohttp answers a bad Expect header before any middleware runs.
        response.headers.update(dict.fromkeys(_ID_HEADERS, request[_ID]))
