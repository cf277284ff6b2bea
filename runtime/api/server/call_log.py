"""Gives each call an id, which its response returns. A call that fails, or that brought its own id, is logged.

Other calls are not, since a line for each would fill the pipe of a parent that does not read it, and stop the server.
"""

import asyncio
import logging
import re
import uuid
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
    outcome: str = "200"
    has_failed: bool = False


_entry: ContextVar[_Entry] = ContextVar("entry")  # aiohttp handles each call in a task of its own.


def install(app: web.Application) -> None:
    """Wraps every other middleware of `app`, so that a call that one of them refuses has an id too."""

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
            if entry.has_failed or entry.request_id == given:
                _log(request, entry)

    app.middlewares.insert(0, log_call)
    app.on_response_prepare.append(_return_id)


def note_failure(failure: Failure) -> None:
    cause = printable(" ".join(failure.message.split()))
    entry = _entry.get()
    entry.outcome = f"{failure.status}, {cause}"
    entry.has_failed = True


def note_disconnect() -> None:
    _entry.get().outcome = "the connection closed before the reply ended"


def _log(request: web.Request, entry: _Entry) -> None:
    level = logging.WARNING if entry.has_failed else logging.INFO
    logger.log(level, "%s %s %s: %s", entry.request_id, request.method, shown(request.path), entry.outcome)


async def _return_id(request: web.Request, response: web.StreamResponse) -> None:
    if entry := _entry.get(None):  # aiohttp answers an Expect header before any middleware runs.
        response.headers.update(dict.fromkeys(_ID_HEADERS, entry.request_id))
