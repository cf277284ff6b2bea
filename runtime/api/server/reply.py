"""What the server and a batch job need of a reply, whichever API's it is."""

import json
import secrets
import time
from abc import ABC, abstractmethod

from runtime.api.outputs import RequestOutput
from runtime.api.server.failures import Failure
from runtime.api.server.openai.calls import Call
from runtime.api.text.json_values import Json
from runtime.api.text.tokenizer import Tokenizer

_PADDED_SIZE = 64  # characters


def padding(content: Json) -> str:
    """Random characters that bring the content's JSON to a multiple of _PADDED_SIZE, and so hide a token's length."""
    return secrets.token_hex(_PADDED_SIZE // 2)[: -len(json.dumps(content)) % _PADDED_SIZE]


class Reply(ABC):
    """Writes the reply to one call, either whole or as the events of a stream."""

    end_of_stream = b""  # These bytes follow the last event.

    def __init__(self, call: Call, identifier: str, model: str, tokenizer: Tokenizer | None, emulated: bool) -> None:
        self._call = call
        self._identifier = identifier
        self._tokenizer = tokenizer
        self._created = int(time.time())
        self._model_fields = {"model": model} | ({"system_fingerprint": "emulated"} if emulated else {})

    @abstractmethod
    def whole(self, results: list[RequestOutput], with_cached: bool) -> Json:
        """The body for the results of all the call's prompts. `with_cached` is whether usage shows cached tokens."""

    @abstractmethod
    def events(self, position: int, update: RequestOutput) -> list[Json]:
        """The events for an update of the prompt at `position`."""

    @abstractmethod
    def closing_events(self) -> list[Json]:
        """The events that follow the last update."""

    def failure_events(self, failure: Failure) -> list[Json]:
        """The events that end a stream which has begun and cannot go on."""
        return [self.error_body(failure)]

    @staticmethod
    @abstractmethod
    def error_body(failure: Failure) -> Json:
        """The body that reports a failure in place of a reply."""
