"""The Python half of the C interface. `csrc/embed/outrider.h` states the contracts, and its functions call `call`."""

import difflib
import itertools
import json
import logging
import os
import re
import threading
from collections import deque
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from runtime.api.engine_thread import EngineThread, Event
from runtime.api.jobs.input.records import record_of
from runtime.api.jobs.results import error_row, result_rows
from runtime.api.jobs.rows import Row, parse_record
from runtime.api.jobs.settings import OPTIONAL_SETTINGS, SAMPLING_FIELDS, SETTINGS, UNCLEAR_NAMES
from runtime.api.outputs import failure_of
from runtime.api.request import Request
from runtime.checks import check_integer, shown
from runtime.engine.config.options import EngineOptions
from runtime.errors import DEAD_END, EngineError
from runtime.model.sampling.params import CHAT_FIELDS, PROMPT_KINDS, SCHEDULING_FIELDS

logger = logging.getLogger(__name__)

_ANY_REQUEST = 0
_DEFAULT_MAX_REQUESTS = 1024
# These are other runtimes' fields, as `_bare` spells them. A name may end in a unit, as `timeout_ms` does.
_UNSUPPORTED_FIELDS = re.compile(
    r"(request)?(priority|deadline|timeout|maxtime)(s|sec|secs|seconds|ms|millis|us|ns|at)?"
    r"|(lora|adapter)(s|request|path|name|id)?|system(prompt)?"
)


class _Status(IntEnum):
    """The values of `outrider_status` that the Python half returns."""

    OK = 0
    INVALID = 1
    QUEUE_FULL = 2
    ENGINE_FAILED = 3
    INTERNAL = 5


class _QueueFull(Exception):
    pass


class _CEvent(NamedTuple):
    """The fields of an `outrider_event`, in its order."""

    request: int
    sample: int
    last: bool
    status: _Status
    token_ids: bytes = b""
    text: bytes = b""
    finish_reason: bytes = b""
    json: bytes = b""
    error: bytes = b""


def _c_string(text: object) -> bytes:
    return str(text).replace("\0", "\\0").encode(errors="replace")


@dataclass
class _Stream:
    """A request, from its submission until its last event has been taken."""

    id: int
    row: Row
    request: Request
    events: deque[_CEvent] = field(default_factory=deque)
    ended_samples: set[int] = field(default_factory=set)

    def _fail(self, status: _Status, cause: str) -> None:
        row_json = json.dumps(error_row(self.row, cause)).encode()
        event = _CEvent(
            self.id, sample=0, last=True, status=status, finish_reason=b"error", json=row_json, error=_c_string(cause)
        )
        self.events.append(event)

    def add(self, update: Event) -> None:
        """Queues an event for each sample that has something new, or one last event if the request has failed."""
        if isinstance(update, EngineError):
            self._fail(_Status.ENGINE_FAILED, str(update))
            return
        if cause := failure_of(update):
            self._fail(_Status.INVALID if cause.startswith(DEAD_END) else _Status.INTERNAL, cause)
            return
        if not update.finished:
            update.prompt_logprobs = None  # The prompt's logprobs are long, so only the last event has them.
        for row in result_rows(self.row, self.request, update, ""):
            sample = row["index"]
            reason = row["finish_reason"] or ""
            if sample in self.ended_samples or not (row["token_ids"] or row["text"] or reason):
                continue
            if reason:
                self.ended_samples.add(sample)
            event = _CEvent(
                self.id,
                sample,
                last=len(self.ended_samples) == self.request.params.n,
                status=_Status.OK,
                token_ids=np.array(row["token_ids"], np.int32).tobytes(),
                text=row["text"].encode(),
                finish_reason=reason.encode(),
                json=json.dumps(row).encode(),
            )
            self.events.append(event)


def _parse_options(options_json: bytes) -> tuple[EngineOptions, int]:
    try:
        options = json.loads(options_json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the options are not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise ValueError(f"the options must be a JSON object, not {shown(options)}")
    max_requests = check_integer("max_requests", options.pop("max_requests", _DEFAULT_MAX_REQUESTS), 1)
    return EngineOptions.from_keywords(**options), max_requests


def _bare(name: str) -> str:
    """A field's name without what naming styles differ in, so that `maxTokens` is `max_tokens`."""
    return re.sub(r"[\W_]", "", name).lower()


def _setting_meant_by(name: str) -> str | None:
    """The setting that the name spells in another style, or with a slip."""
    bare = _bare(name[:100])
    settings = {_bare(each): each for each in SETTINGS if each not in PROMPT_KINDS}
    # A short name is too close to everyday words, and a lower cutoff takes `n_tokens` for `min_tokens`.
    often_misspelt = [each for each in map(_bare, (*SAMPLING_FIELDS, *CHAT_FIELDS, "cache_salt")) if len(each) > 6]
    close = difflib.get_close_matches(bare, often_misspelt, n=1, cutoff=0.88)
    return settings.get(close[0] if close else bare)


def _refuse_ignored_settings(metadata: dict[str, Any]) -> None:
    """Refuses metadata that looks like a setting, since a host would never learn that the setting was ignored."""
    for name, value in metadata.items():
        if value in (None, "", [], {}) or (name, value) == ("echo", False) or name in SCHEDULING_FIELDS:
            continue  # The field is empty, has its default value, or is honoured.
        if _UNSUPPORTED_FIELDS.fullmatch(_bare(name)) or name in (*UNCLEAR_NAMES, *OPTIONAL_SETTINGS):
            raise ValueError(f"{shown(name)} is not supported; if it is the host's own data, nest it in another field")
        if setting := _setting_meant_by(name):
            raise ValueError(f"a request has no field {shown(name)}; did you mean {setting}?")


def _parse_row(request_id: int, row_json: bytes, token_ids: bytes | None) -> Row:
    record = record_of(number=request_id, line=1, text=row_json.decode(errors="surrogateescape"))
    row = parse_record(record)
    if cause := row.cause or row.start_error:
        raise ValueError(cause)
    if row.openai_format:
        raise ValueError("rows in the OpenAI batch format are for files; give the prompt and its parameters directly")
    _refuse_ignored_settings(row.metadata)
    row.prompt |= {name: row.metadata.get(name) for name in SCHEDULING_FIELDS}
    if token_ids is not None:
        if "prompt_token_ids" in row.prompt:
            raise ValueError("the prompt is given both in token_ids and in the row")
        row.prompt["prompt_token_ids"] = np.frombuffer(token_ids, np.int32).tolist()
    return row


class _Engine:
    """An `outrider_engine`. Each public method is the C function of that name."""

    def __init__(self, options_json: bytes) -> None:
        options, self._max_requests = _parse_options(options_json)
        self._changed = threading.Condition()  # This guards all the fields below.
        self._streams: dict[int, _Stream] = {}
        self._ready: dict[int, _Stream] = {}  # These streams have events. The longest waiting is first.
        self._failure: EngineError | None = None  # This is set with the last events, so no reader misses one.
        self._readable = False
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            self._thread = EngineThread(options, self._deliver)
        except BaseException:
            os.close(self._fd)
            raise

    def submit(self, request_id: int, row_json: bytes, token_ids: bytes | None) -> None:
        if request_id == _ANY_REQUEST:
            raise ValueError("a request's id cannot be 0")
        intake = self._thread.frontend.intake
        row = _parse_row(request_id, row_json, token_ids)
        params = intake.default_params.overridden(**row.sampling)
        request = intake.prepare(row.prompt, params, str(request_id))
        with self._changed:
            if request_id in self._streams:
                raise ValueError(f"request id {request_id} is already in use")
            if len(self._thread) >= self._max_requests:
                raise _QueueFull(f"the queue is full: max_requests is {self._max_requests}")
            stream = _Stream(request_id, row, request)
            self._thread.submit(request, stream, stream=True)
            self._streams[request_id] = stream

    def _deliver(self, updates: list[tuple[_Stream, Event]]) -> None:
        with self._changed:
            for stream, update in updates:
                stream.add(update)
                if stream.events:
                    self._ready[stream.id] = stream
            self._failure = self._thread.failure
            self._update_fd()
            self._changed.notify_all()

    def _update_fd(self) -> None:
        """Keeps the eventfd readable for exactly as long as there is an event to take or a failure to report."""
        readable = bool(self._ready or self._failure)
        if readable and not self._readable:
            os.eventfd_write(self._fd, 1)
        elif self._readable and not readable:
            os.eventfd_read(self._fd)
        self._readable = readable

    def next_events(self, request_id: int, timeout_ms: int, capacity: int) -> list[_CEvent]:
        def next_stream() -> _Stream | None:
            return next(iter(self._ready.values()), None) if request_id == _ANY_REQUEST else self._ready.get(request_id)

        def is_unknown() -> bool:
            return request_id != _ANY_REQUEST and request_id not in self._streams

        timeout = timeout_ms / 1000 if timeout_ms >= 0 else None
        events: list[_CEvent] = []
        with self._changed:
            self._changed.wait_for(lambda: next_stream() or self._failure or is_unknown(), timeout)
            if is_unknown():
                raise ValueError(f"request {request_id} is unknown, or its last event has been taken")
            while len(events) < capacity and (stream := next_stream()):
                events.append(stream.events.popleft())
                if not stream.events:
                    del self._ready[stream.id]
                if events[-1].last:
                    del self._streams[stream.id]
            if self._failure and not events:
                raise EngineError(str(self._failure))
            self._update_fd()
        return events

    def event_fd(self) -> int:
        return self._fd

    def cancel(self, request_id: int) -> None:
        if request := self._thread.find(str(request_id)):
            self._thread.abort(request)

    def stats(self) -> str:
        return json.dumps(self._thread.frontend.stats())

    def metrics(self) -> str:
        return json.dumps([asdict(metric) for metric in self._thread.frontend.metrics()])

    def destroy(self) -> None:
        self._thread.close()
        os.close(self._fd)  # Nothing uses the descriptor again, since a stopped engine stays readable.


_engines: dict[int, _Engine] = {}
_handles = itertools.count(1)


def _dispatch(name: str, handle: int, arguments: tuple[Any, ...]) -> Any:
    if name == "create":
        handle = next(_handles)
        _engines[handle] = _Engine(*arguments)
        return handle
    engine = _engines.pop(handle, None) if name == "destroy" else _engines.get(handle)
    if engine is None:
        raise ValueError("the engine is NULL, or has been destroyed")
    return getattr(engine, name)(*arguments)


def call(name: str, handle: int, arguments: tuple[Any, ...]) -> tuple[_Status, bytes, Any]:
    """Runs `outrider_<name>`, and gives its status, its error message and its result."""
    try:
        return _Status.OK, b"", _dispatch(name, handle, arguments)
    except ValueError as error:
        return _Status.INVALID, _c_string(error), None
    except _QueueFull as error:
        return _Status.QUEUE_FULL, _c_string(error), None
    except EngineError as error:
        return _Status.ENGINE_FAILED, _c_string(error), None
    except Exception as error:
        logger.exception("outrider_%s failed", name)
        return _Status.INTERNAL, _c_string(repr(error)), None
