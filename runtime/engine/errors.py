"""Bad input is a ValueError, and leaves the engine usable. This is the other kind of failure."""


class EngineError(RuntimeError):
    """The engine has failed or is closed, and cannot go on."""
