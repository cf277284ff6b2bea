"""Bad input is a ValueError, and leaves the engine usable. EngineError is the other kind of failure."""

import functools
import logging
import os

NO_TOKEN = -1  # The sampler draws this from logits that hold NaN or +inf, or only -inf. It fails only its own request.
# An error's text begins so when a running request fails by its own constraints.
DEAD_END = "the constraints cannot be followed"


class ContextLengthError(ValueError):
    """A request needs more positions than the model's context, or the whole cache, has."""

    code = "context_length_exceeded"  # At this code of OpenAI's, clients shorten the history and try again.


class EngineError(RuntimeError):
    """The engine has failed or is closed, and cannot go on."""


class GaveUp(EngineError):
    """A supervisor will not replace a process that has failed."""


def check_not_forked(owner: int) -> None:
    """Raises in a forked child, which has none of the threads, workers or GPU state of the process `owner`."""
    if os.getpid() != owner:
        raise EngineError("this engine cannot be used after a fork; create one in the child, or start it with spawn")


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


@functools.lru_cache(maxsize=4)  # A job reads its config twice, and every layer may have the same warning.
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("warning: %s", message)
