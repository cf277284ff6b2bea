"""Why a call has failed, in terms that each API can put in its own error body."""

from runtime.api.outputs import RequestOutput, failure_of
from runtime.errors import DEAD_END


class Failure(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        """`status` is the HTTP status, and `code` is the name by which clients know the cause."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code


def raise_if_failed(result: RequestOutput) -> None:
    if cause := failure_of(result):
        raise Failure(400 if cause.startswith(DEAD_END) else 500, cause, "generation_failed")
