"""A request on the caller's side: its samples' text, stop strings and outputs."""

import hashlib
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict, replace

from runtime.api.detokenizer import Detokenizer, find_stop, safe_length
from runtime.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from runtime.api.tokenizer import Tokenizer
from runtime.engine.params import SamplingParams
from runtime.engine.sequence import Sequence
from runtime.model.chunk import SamplingRule, TokenScore

_GREEDY_BELOW = 1e-5


def hash64(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _logprobs(token: int, score: TokenScore, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    entries = {token: (score.logprob, score.rank)}
    for rank, (other, logprob) in enumerate(zip(score.top_tokens, score.top_logprobs, strict=True), 1):
        entries.setdefault(other, (logprob, rank))
    return {key: Logprob(*entry, tokenizer.decode([key]) if tokenizer else None) for key, entry in entries.items()}


class Sample:
    def __init__(self, request: "Request", index: int, sequence: Sequence) -> None:
        self.request, self.index, self.sequence = request, index, sequence
        self.text, self.tokens = "", 0  # what has been read from the sequence
        self.logprobs: list[dict[int, Logprob]] = []
        self._total_logprob = 0.0
        self._sent_text = self._sent_tokens = 0
        tokenizer, skip = request.tokenizer, request.params.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt_tokens, skip) if tokenizer else None

    def catch_up(self) -> None:
        """Reads the sequence's new tokens one by one, so that a stop string ends it where plain decoding would."""
        sequence, params = self.sequence, self.request.params
        while (position := sequence.prompt_len + self.tokens) < sequence.committed:
            token = sequence.tokens[position]
            if params.logprobs is not None:
                self.logprobs.append(_logprobs(token, sequence.scores[self.tokens], self.request.tokenizer))
                self._total_logprob += sequence.scores[self.tokens].logprob
            self.tokens += 1
            is_stop_token = sequence.finish_reason == "stop" and position + 1 == sequence.committed
            if not self._detokenizer or (is_stop_token and not params.include_stop_str_in_output):
                continue
            new = self._detokenizer.add(token)
            self.text += new
            if (
                params.stop
                and new
                and self.tokens > params.min_tokens
                and (found := find_stop(self.text, len(new), params.stop))
            ):
                start, stop = found
                self.text = self.text[: start + len(stop) * params.include_stop_str_in_output]
                sequence.end(self.tokens, "stop", stop)

    def output(self, only_new: bool) -> CompletionOutput:
        sequence, params = self.sequence, self.request.params
        settled = sequence.finish_reason or params.include_stop_str_in_output
        text_end = len(self.text) if settled else safe_length(self.text, params.stop or ())
        text_start, first = (self._sent_text, self._sent_tokens) if only_new else (0, 0)
        self._sent_text, self._sent_tokens = text_end, self.tokens
        scored = params.logprobs is not None
        return CompletionOutput(
            self.index,
            self.text[text_start:text_end],
            sequence.tokens[sequence.prompt_len + first : sequence.prompt_len + self.tokens],
            self._total_logprob if scored else None,
            self.logprobs[first:] if scored else None,
            sequence.finish_reason,
            sequence.stop_reason,
        )


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_tokens: list[int],
        params: SamplingParams,
        max_len: int,
        eos_tokens: list[int],
        tokenizer: Tokenizer | None,
        indices: Iterable[int] | None = None,
    ) -> None:
        """`indices` picks some of the `n` samples; each is the same whichever others run."""
        self.id, self.prompt, self.prompt_tokens = request_id, prompt, prompt_tokens
        self.params, self.tokenizer = params, tokenizer
        self.metrics = RequestMetrics(time.monotonic())
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        seed = secrets.randbits(64) if params.seed is None else params.seed
        stop_tokens = frozenset(params.stop_token_ids or ())
        rule = SamplingRule(
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            top_k=params.top_k if 0 < params.top_k < 2**24 else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            prompt_len=len(prompt_tokens),
            banned=sorted(stop_tokens.union(eos_tokens)) if params.min_tokens else (),
            banned_until=len(prompt_tokens) + min(params.min_tokens, max_len),
            logprobs=params.logprobs,
        )
        self.samples: list[Sample] = []
        for index in range(params.n) if indices is None else indices:
            # One sample scores the prompt for all.
            own = rule._replace(
                noise_seed=hash64(seed, index), prompt_logprobs=None if self.samples else params.prompt_logprobs
            )
            sequence = Sequence(prompt_tokens, max_len, own, () if params.ignore_eos else eos_tokens, stop_tokens)
            self.samples.append(Sample(self, index, sequence))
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
            replace(self.metrics),
        )

    def count_finished(self, sample: Sample, now: float) -> None:
        for name, count in asdict(sample.sequence.speculation).items():
            setattr(self.metrics, name, getattr(self.metrics, name) + count)
        self.unfinished -= 1
        if not self.unfinished:
            self.metrics.finished_time = now
