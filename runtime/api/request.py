"""A request on the caller's side: its samples' text, stop strings and outputs."""

import hashlib
import secrets
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from runtime.api.detokenizer import Detokenizer, stops_with_special_tokens
from runtime.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from runtime.api.tokenizer import Tokenizer
from runtime.engine.params import SamplingParams
from runtime.engine.sequence import Sequence
from runtime.model.chunk import SamplingRule, TokenScore

_LEAST_TEMPERATURE, _LEAST_TOP_P = 1e-5, 1e-30  # below either, sampling is greedy


def hash64(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class PromptTokens(NamedTuple):
    text: str | None
    tokens: list[int]
    new_turn: bool = False  # the output starts a message of its own


def _logprobs(token: int, score: TokenScore, tokenizer: Tokenizer | None, opening: bool = False) -> dict[int, Logprob]:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        if tokenizer is None:
            return Logprob(logprob, rank, None)
        spelled = tokenizer.bytes_of(token, opening)
        return Logprob(logprob, rank, spelled.decode(errors="replace"), spelled)

    entries = {token: entry(token, score.logprob, score.rank)}
    for rank, (other, logprob) in enumerate(zip(score.top_tokens, score.top_logprobs, strict=True), 1):
        if other != token:
            entries[other] = entry(other, logprob, rank)
    return entries


def _detokenizers(tokenizer: Tokenizer, params: SamplingParams, prompt: PromptTokens) -> Callable[[], Detokenizer]:
    skipped = tokenizer.special_tokens if params.skip_special_tokens else ()
    opening = prompt.new_turn or all(token in skipped for token in prompt.tokens)
    return partial(Detokenizer, tokenizer, params, opening, stops_with_special_tokens(tokenizer, params))


class Sample:
    def __init__(self, request: "Request", index: int, sequence: Sequence, detokenizer: Detokenizer | None) -> None:
        self.request, self.index, self.sequence, self._detokenizer = request, index, sequence, detokenizer
        self.tokens = 0  # that have been read from the sequence
        self.logprobs: list[dict[int, Logprob]] = []
        self._total_logprob = 0.0
        self._sent_pieces = self._sent_tokens = 0
        self._text_can_wait = not request.params.stop and request.params.logprobs is None  # until it is asked for

    def catch_up(self) -> None:
        """Reads the sequence's new tokens one by one, so that a stop string ends it where plain decoding would."""
        sequence, params, detokenizer = self.sequence, self.request.params, self._detokenizer
        if self._text_can_wait:
            self.tokens = sequence.committed - sequence.prompt_len
            return
        while (position := sequence.prompt_len + self.tokens) < sequence.committed:
            token = sequence.tokens[position]
            if params.logprobs is not None:
                score, opening = sequence.scores[self.tokens], bool(detokenizer and detokenizer.opening)
                self.logprobs.append(_logprobs(token, score, self.request.tokenizer, opening))
                self._total_logprob += score.logprob
            self.tokens += 1
            is_stop_token = sequence.finish_reason == "stop" and position + 1 == sequence.committed
            if not detokenizer:
                continue
            if is_stop_token and not params.include_stop_str_in_output:
                if detokenizer.skips(token):  # it shows no text, but may complete a stop string
                    detokenizer.add(token, may_stop=True)
            elif stop := detokenizer.add(token, may_stop=self.tokens > params.min_tokens):
                sequence.end(self.tokens, "stop", stop)

    def output(self, only_new: bool) -> CompletionOutput:
        sequence, detokenizer = self.sequence, self._detokenizer
        first_unsent, end = sequence.prompt_len + self._sent_tokens, sequence.prompt_len + self.tokens
        if detokenizer and self._text_can_wait and end > first_unsent:
            hides_last = sequence.finish_reason == "stop" and not self.request.params.include_stop_str_in_output
            detokenizer.add_all(sequence.tokens[first_unsent : end - hides_last])
        if detokenizer and detokenizer.held and sequence.finish_reason:
            detokenizer.finish()
        pieces = detokenizer.settled if detokenizer else []
        first_piece, first = (self._sent_pieces, self._sent_tokens) if only_new else (0, 0)
        self._sent_pieces, self._sent_tokens = len(pieces), self.tokens
        scored = self.request.params.logprobs is not None
        return CompletionOutput(
            self.index,
            "".join(pieces[first_piece:]),
            sequence.tokens[sequence.prompt_len + first : end],
            self._total_logprob if scored else None,
            self.logprobs[first:] if scored else None,
            sequence.finish_reason,
            sequence.stop_reason,
        )


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: PromptTokens,
        params: SamplingParams,
        max_len: int,
        eos_tokens: list[int],
        tokenizer: Tokenizer | None,
        indices: Iterable[int] | None = None,
        caller: Hashable = None,
        emulated: bool = False,
    ) -> None:
        """`indices` picks some of the `n` samples; each is the same whichever others run.

        Requests with the same `caller` share one fair part of the engine. By default each has its own.
        """
        prompt_tokens, caller = prompt.tokens, object() if caller is None else caller
        self.id, self.prompt, self.prompt_tokens = request_id, prompt.text, prompt_tokens
        self.params, self.tokenizer, self.emulated = params, tokenizer, emulated
        self.metrics = RequestMetrics(time.monotonic())
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        seed = secrets.randbits(64) if params.seed is None else params.seed
        stop_tokens = frozenset(params.stop_token_ids or ())
        greedy = params.temperature < _LEAST_TEMPERATURE or params.top_p < _LEAST_TOP_P
        rule = SamplingRule(
            temperature=0.0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < 2**24 else 0,
            top_p=1.0 if greedy else params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            prompt_len=len(prompt_tokens),
            banned=sorted(stop_tokens.union(eos_tokens)) if params.min_tokens else (),
            banned_until=len(prompt_tokens) + min(params.min_tokens, max_len),
            logprobs=params.logprobs,
        )
        new_detokenizer = _detokenizers(tokenizer, params, prompt) if tokenizer else lambda: None
        self.samples: list[Sample] = []
        for index in range(params.n) if indices is None else indices:
            # One sample scores the prompt for all.
            own = rule._replace(
                noise_seed=hash64(seed, index), prompt_logprobs=None if self.samples else params.prompt_logprobs
            )
            sequence = Sequence(prompt_tokens, max_len, own, () if params.ignore_eos else eos_tokens, stop_tokens)
            sequence.caller = caller
            self.samples.append(Sample(self, index, sequence, new_detokenizer()))
        self.unfinished = len(self.samples)

    def output(self, only_new: bool = False) -> RequestOutput:
        first = self.samples[0].sequence
        if self._prompt_logprobs is None and self.params.prompt_logprobs is not None and first.unscored_from is None:
            scored = zip(self.prompt_tokens[1:], first.prompt_scores, strict=True)
            self._prompt_logprobs = [None, *(_logprobs(token, score, self.tokenizer) for token, score in scored)]
        return RequestOutput(
            self.id,
            self.prompt,
            self.prompt_tokens,
            self._prompt_logprobs,
            [sample.output(only_new) for sample in self.samples],
            not self.unfinished,
            first.cached_tokens or 0,
            RequestMetrics(**vars(self.metrics)),
            self.emulated,
        )

    def count_finished(self, sample: Sample, now: float) -> None:
        for name, count in sample.sequence.speculation.counts().items():
            setattr(self.metrics, name, getattr(self.metrics, name) + count)
        self.unfinished -= 1
        if not self.unfinished:
            self.metrics.finished_time = now
