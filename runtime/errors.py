"""Bad input is a ValueError, and leaves the engine usable. EngineError is the other kind of failure."""


class EngineError(RuntimeError):
    """The engine has failed or is closed, and cannot go on."""


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
