"""How one sequence's tokens are sampled, in plain values that cross processes.

A sampling feature is a field of `SamplingParams` and a logits processor here. The processor says what it needs, and a
fast path serves only the needs that it knows, so no feature can be ignored by mistake.
"""

from collections.abc import Collection, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple, Protocol, get_args

from runtime.model.sampling.params import SamplingParams

NOISE_STRIDE = 0x9E3779B97F4A7C15  # SplitMix64's step, from one position to the next
# Sampling is greedy below either of these limits.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-30


class Need(Flag):
    """What a feature needs beyond the sampling kernel, which does temperature, top-k, top-p and min-p."""

    NOTHING = 0
    HOST = auto()  # The host prepares inputs for each token, or reads more than the token back.
    TOKEN_IDS = auto()  # The device must have the sequence's token ids.
    WHOLE_ROW = auto()  # A logit's result depends on other logits, so tensor shards must exchange them all.


class Logits(Protocol):
    """The rows of logits that one forward samples from, as a processor edits them. `logits.py` implements this."""

    def add(self, row: int, tokens: Sequence[int], values: Sequence[float]) -> None: ...

    def forbid(self, row: int, tokens: Sequence[int]) -> None: ...

    def penalise(self, row: int, repetition: float, presence: float, frequency: float) -> None: ...


class LogitsProcessor(Protocol):
    """A named tuple that is a field of `SamplingRule`. Its `from_params` gives None if a request does not use it."""

    def needs(self, generated: int) -> Need:
        """What the processor needs for the token that follows that many generated ones."""

    def apply(self, logits: Logits, row: int, generated: int) -> None: ...


class LogitBias(NamedTuple):
    tokens: Sequence[int]  # with no repeats
    biases: Sequence[float]

    @classmethod
    def from_params(cls, params: SamplingParams, endings: Collection[int]) -> "LogitBias | None":
        return cls(list(params.logit_bias), list(params.logit_bias.values())) if params.logit_bias else None

    def needs(self, generated: int) -> Need:
        return Need.HOST

    def apply(self, logits: Logits, row: int, generated: int) -> None:
        logits.add(row, self.tokens, self.biases)


class Penalties(NamedTuple):
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0

    @classmethod
    def from_params(cls, params: SamplingParams, endings: Collection[int]) -> "Penalties | None":
        penalties = cls(params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        return None if penalties == cls() else penalties

    def needs(self, generated: int) -> Need:
        return Need.HOST | Need.TOKEN_IDS

    def apply(self, logits: Logits, row: int, generated: int) -> None:
        logits.penalise(row, *self)


class MinTokens(NamedTuple):
    """Forbids the tokens that would end a sequence, until it has generated enough."""

    least: int
    endings: Sequence[int]

    @classmethod
    def from_params(cls, params: SamplingParams, endings: Collection[int]) -> "MinTokens | None":
        return cls(min(params.min_tokens, 2**31), sorted(endings)) if params.min_tokens and endings else None

    def needs(self, generated: int) -> Need:
        return Need.HOST if generated < self.least else Need.NOTHING

    def apply(self, logits: Logits, row: int, generated: int) -> None:
        if generated < self.least:
            logits.forbid(row, self.endings)


class SamplingRule(NamedTuple):
    """With the position, this is all that a sampled token depends on."""

    noise_seed: int = 0  # 64 bits
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    prompt_len: int = 0
    logprobs: int | None = None
    processed_logprobs: bool = False  # The logprobs are those of the distribution that is sampled from.
    prompt_logprobs: int | None = None
    # The remaining fields are the logits processors.
    logit_bias: LogitBias | None = None
    penalties: Penalties | None = None
    min_tokens: MinTokens | None = None

    @classmethod
    def from_params(cls, params: SamplingParams, prompt_len: int, endings: Collection[int]) -> "SamplingRule":
        """The rule that a request's samples share. `endings` are the tokens that would stop one."""
        greedy = params.temperature < _LEAST_TEMPERATURE or params.top_p < _LEAST_TOP_P
        return cls(
            temperature=0.0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < 2**24 else 0,
            top_p=1.0 if greedy else params.top_p,
            min_p=params.min_p,
            prompt_len=prompt_len,
            logprobs=params.logprobs,
            **{name: processor.from_params(params, endings) for name, processor in _PROCESSORS.items()},
        )

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def processors(self) -> tuple[LogitsProcessor, ...]:
        fields: tuple[Any, ...] = self
        return tuple(filter(None, fields[_FIRST_PROCESSOR:]))

    def needs(self, position: int) -> Need:
        """What the features in use need, in order to sample the token at `position`."""
        needs = Need.NOTHING if self.logprobs is None else Need.HOST | Need.WHOLE_ROW
        for processor in self.processors:
            needs |= processor.needs(position - self.prompt_len)
        return needs

    @property
    def reads_token_ids(self) -> bool:
        return any(self[_FIRST_PROCESSOR:]) and Need.TOKEN_IDS in self.needs(self.prompt_len)

    def without_first(self, tokens: int) -> "SamplingRule":
        """The rule for the sequence without its first `tokens`: each token has a lower position and the same noise."""
        noise_seed = (self.noise_seed + tokens * NOISE_STRIDE) % 2**64
        return self._replace(noise_seed=noise_seed, prompt_len=self.prompt_len - tokens)


_FIRST_PROCESSOR = SamplingRule._fields.index("prompt_logprobs") + 1
# Each processor's class is the `X` in its field's annotation, `X | None`.
_PROCESSORS = {name: get_args(kind)[0] for name, kind in list(SamplingRule.__annotations__.items())[_FIRST_PROCESSOR:]}
