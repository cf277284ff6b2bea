"""Gives each call an id, returns the id in the response's headers, and logs one line under it when the call ends."""

import asyncio
import logging
import re
import uuid
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from runtime.api.flags import printable
from runtime.api.server.failures import Failure
from runtime.checks import shown

logger = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[!-~]{1,128}")  # Visible ASCII cannot break a header or a line of the log.
_ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read the first, and Anthropic's the second.


@dataclass
class _Entry:
    request_id: str
    trouble: str | None = None  # Why the call did not succeed.


_entry: ContextVar[_Entry] = ContextVar("entry")  # aiohttp handles each call in a task of its own.


def install(app: web.Application, unlogged_paths: Collection[str]) -> None:
    """Logs the application's calls. A call to one of `unlogged_paths` is logged only if it fails."""

    @web.middleware
    async def log_call(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "")
        entry = _Entry(given if _SAFE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}")
        _entry.set(entry)
        try:
            return await handler(request)
        except asyncio.CancelledError:
            note_disconnect()
            raise
        finally:
            if entry.trouble or request.path not in unlogged_paths:
                _log(request, entry)

    app.middlewares.insert(0, log_call)
    app.on_response_prepare.append(_return_id)


def note_failure(failure: Failure) -> None:
    cause = printable(" ".join(failure.message.split()))
    _entry.get().trouble = f"{failure.status}, {cause}"


def note_disconnect() -> None:
    _entry.get().trouble = "the connection closed before the reply ended"


def _log(request: web.Request, entry: _Entry) -> None:
    level = logging.WARNING if entry.trouble else logging.INFO
    logger.log(level, "%s %s %s: %s", entry.request_id, request.method, shown(request.path), entry.trouble or 200)


async def _return_id(request: web.Request, response: web.StreamResponse) -> None:
    if entry := _entry.get(None):  # aiohttp answers an Expect header before any middleware runs.
        response.headers.update(dict.fromkeys(_ID_HEADERS, entry.request_id))
