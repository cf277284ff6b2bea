"""What a request gives back. The names are vLLM's."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Logprob:
    logprob: float  # in the model's raw distribution, unless logprobs_mode says otherwise
    rank: int  # 1 is the likeliest
    decoded_token: str | None
    token_bytes: bytes | None = field(default=None, compare=False)  # exact, even for a part of a character


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each position: the sampled token first, then the likeliest
    finish_reason: str | None  # stop, length, abort or error
    stop_reason: int | str | None  # the stop token or string, or the cause of an error
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's shape


@dataclass
class RequestMetrics:
    """Times are `time.monotonic()`, divided by any emulated slowdown. Counts are summed over the samples."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None
    rounds: int = 0
    draft_tokens: int = 0
    verified_drafts: int = 0
    accepted_tokens: int = 0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    emulated: bool = False  # If so, the tokens mean nothing, and the times are an emulated card's.


def failure_of(result: RequestOutput) -> str | None:
    """Why the request failed, if it did."""
    return next((str(output.stop_reason) for output in result.outputs if output.finish_reason == "error"), None)
