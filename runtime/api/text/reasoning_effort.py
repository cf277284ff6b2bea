"""OpenAI's `reasoning_effort`, and the variables by which chat templates take it."""

from typing import Any

from runtime.api.text.json_values import Json
from runtime.checks import shown

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def check_effort(name: str, value: Any) -> str:
    if value not in _EFFORTS:
        raise ValueError(f"{name} must be one of {', '.join(_EFFORTS)}, not {shown(value)}")
    return value


def variables_for(effort: str) -> Json:
    """An effort under each name that templates know. Most have only a switch, which any effort but none turns on."""
    reasons = effort != "none"
    return {"reasoning_effort": effort, "enable_thinking": reasons, "thinking": reasons}
