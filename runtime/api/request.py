"""A request on the caller's side: its samples' text, stop strings and outputs."""

import hashlib
import time
from typing import NamedTuple

from runtime.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from runtime.api.text.detokenizer import Detokenizer
from runtime.api.text.reply_form import ReplyForm
from runtime.api.text.reply_parser import Parts, ReplyParser
from runtime.api.text.stops import StopFilter, stops_with_special_tokens
from runtime.api.text.structured.grammars import call_checker
from runtime.api.text.tokenizer import Tokenizer
from runtime.executor.spec import Emulation
from runtime.model.chunk import TokenScore
from runtime.model.sampling.params import SamplingParams
from runtime.sequences.sequence import Sequence


def hash64(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class PromptTokens(NamedTuple):
    """A tokenised prompt, and what its chat template says about the reply."""

    text: str | None
    tokens: list[int]
    new_turn: bool = False  # whether the output starts a message of its own
    form: ReplyForm = ReplyForm()
    preamble: int = 0  # how many first tokens other requests are likely to share, such as a system prompt's


def _logprobs(token: int, score: TokenScore, tokenizer: Tokenizer | None, opening: bool = False) -> dict[int, Logprob]:
    """The logprobs at one position: the token's own, then the likeliest. A text's `opening` loses its space."""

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


def _answer_stops(params: SamplingParams, form: ReplyForm, tokenizer: Tokenizer) -> list[str]:
    """The stop strings that are looked for only in the answer's text, and not in reasoning or calls.

    A stop string with a marker or a special token could never be found there, so it is meant for the whole reply.
    """
    if form.whole_text or not (params.stop and form.spelled_markers()):
        return []
    markers = [*form.markers, *form.syntax.tags(), *tokenizer.special_tokens.values()]
    return [stop for stop in params.stop if not any(marker in stop for marker in markers)]


class _TextFactory:
    """Makes each sample's detokenizer, and a parser for its reply if that may have reasoning or calls."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: PromptTokens) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._keeps_stop = params.include_stop_str_in_output
        form = prompt.form
        skipped = tokenizer.special_tokens if params.skip_special_tokens else {}
        # A text's first token loses its leading space, unless a grammar has allowed its bytes as they are.
        begins_a_text = prompt.new_turn or all(token in skipped for token in prompt.tokens)
        self._opening = begins_a_text and params.structured_outputs is None
        self._hidden: list[str] = []  # special tokens that only the parser sees, since they mark reasoning or calls
        if markers := form.spelled_markers():
            self._hidden = [text for text in skipped.values() if text in markers]
            skipped = {token: text for token, text in skipped.items() if text not in self._hidden}
        self._skipped = skipped
        self._answer_stops = _answer_stops(params, form, tokenizer)
        self._other_stops = [stop for stop in params.stop or () if stop not in self._answer_stops]
        self._shown_lengths = stops_with_special_tokens(self._other_stops, skipped)
        self._are_calls = call_checker(form) if form.answers_or_calls else None

    def detokenizer(self) -> Detokenizer:
        stops = StopFilter(self._other_stops, self._keeps_stop, self._shown_lengths) if self._other_stops else None
        return Detokenizer(self._tokenizer, self._skipped, self._opening, stops)

    def parser(self, noise_seed: int) -> ReplyParser | None:
        def call_id(number: int) -> str:
            """A call's id has nine letters and digits, as Mistral's templates demand, and follows from the seed."""
            return f"{hash64(noise_seed, self._prompt.text, number):016x}"[:9]

        form = self._prompt.form
        if not (form.reasoning or form.may_call or form.lead):
            return None
        stops = StopFilter(self._answer_stops, self._keeps_stop) if self._answer_stops else None
        return ReplyParser(form, self._hidden, call_id, stops, self._are_calls)


class Sample:
    """Reads one sequence's tokens as text and logprobs."""

    def __init__(self, request: "Request", index: int, sequence: Sequence, text: _TextFactory | None) -> None:
        self.request = request
        self.index = index
        self.sequence = sequence
        self._detokenizer = text.detokenizer() if text else None
        self._parser = text.parser(sequence.rule.noise_seed) if text else None
        self.tokens = 0  # how many generated tokens have been read from the sequence
        self.advanced_at = 0.0  # when it last gained any
        self._logprobs: list[dict[int, Logprob]] = []
        self._total_logprob = 0.0
        self._taken_pieces = 0  # how many of the detokenizer's settled pieces have been read
        self._sent_tokens = 0  # how many tokens have been in an output
        # Without stop strings and logprobs, tokens are decoded only when an output is asked for.
        self._text_can_wait = not request.params.stop and request.params.logprobs is None

    def catch_up(self) -> None:
        """Reads the sequence's new tokens one by one, so that a stop string ends it where plain decoding would."""
        sequence = self.sequence
        params = self.request.params
        if params.max_tokens == 0 and sequence.committed > sequence.prompt_len:  # The engine always samples one.
            sequence.end(0, "length")
        if self._text_can_wait:
            self.tokens = sequence.committed - sequence.prompt_len
            return
        detokenizer = self._detokenizer
        while (position := sequence.prompt_len + self.tokens) < sequence.committed:
            token = sequence.tokens[position]
            if params.logprobs is not None:
                score = sequence.scores[self.tokens]
                opening = bool(detokenizer and detokenizer.opening)
                self._logprobs.append(_logprobs(token, score, self.request.tokenizer, opening))
                self._total_logprob += score.logprob
            self.tokens += 1
            is_stop_token = sequence.finish_reason == "stop" and position + 1 == sequence.committed
            if not detokenizer:
                continue
            if is_stop_token and not params.include_stop_str_in_output:
                if detokenizer.skips(token):  # The token shows no text, but may complete a stop string.
                    detokenizer.add(token, may_stop=True)
            elif stop := detokenizer.add(token, may_stop=self.tokens > params.min_tokens):
                sequence.end(self.tokens, "stop", stop)
            if self._parser and self._parser.stops:
                self._stop_within_the_answer(self._parser, self._parser.stops)

    def _stop_within_the_answer(self, parser: ReplyParser, stops: StopFilter) -> None:
        """Gives the newest token's text to the parser, which looks for stop strings outside reasoning and calls."""
        stops.may_stop = self.tokens > self.request.params.min_tokens
        is_last = self.sequence.prompt_len + self.tokens == self.sequence.committed
        finish_reason = self.sequence.finish_reason if is_last else None
        parser.read(self._new_text(finish_reason), finish_reason)
        if stops.found:
            self.sequence.end(self.tokens, "stop", stops.found)

    def output(self, only_new: bool) -> CompletionOutput:
        sequence = self.sequence
        first_unsent = sequence.prompt_len + self._sent_tokens
        end = sequence.prompt_len + self.tokens
        if self._detokenizer and self._text_can_wait and end > first_unsent:
            hides_stop_token = sequence.finish_reason == "stop" and not self.request.params.include_stop_str_in_output
            end_of_text = end - 1 if hides_stop_token else end
            self._detokenizer.add_all(sequence.tokens[first_unsent:end_of_text])
        text, reasoning, tool_calls = self._parts(only_new)
        first = self._sent_tokens if only_new else 0
        self._sent_tokens = self.tokens
        scored = self.request.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=sequence.tokens[sequence.prompt_len + first : end],
            cumulative_logprob=self._total_logprob if scored else None,
            logprobs=self._logprobs[first:] if scored else None,
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
            reasoning=reasoning,
            tool_calls=tool_calls,
        )

    def _new_text(self, finish_reason: str | None) -> str:
        """Returns the text that the detokenizer has settled since the last call."""
        if self._detokenizer is None:
            return ""
        if finish_reason:
            self._detokenizer.finish()
        pieces = self._detokenizer.settled[self._taken_pieces :]
        self._taken_pieces += len(pieces)
        return "".join(pieces)

    def _parts(self, only_new: bool) -> Parts:
        new = self._new_text(self.sequence.finish_reason)
        if self._parser is None:
            return Parts(new if only_new or self._detokenizer is None else "".join(self._detokenizer.settled))
        self._parser.read(new, self.sequence.finish_reason)
        return self._parser.parts(only_new)


class Request:
    """One prompt and its samples. It has finished when `unfinished`, a count of those samples, is 0."""

    def __init__(
        self,
        request_id: str,
        prompt: PromptTokens,
        params: SamplingParams,
        sequences: dict[int, Sequence],
        tokenizer: Tokenizer | None,
        emulation: Emulation | None,
    ) -> None:
        """`sequences` are keyed by their samples' indices."""
        self.id = request_id
        self.prompt = prompt
        self.params = params
        self.tokenizer = tokenizer
        self._emulated = emulation is not None
        self.metrics = RequestMetrics(time.monotonic() / (emulation.slowdown if emulation else 1))
        self.deadline: float | None = None  # on the clock of `metrics`
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        text = _TextFactory(tokenizer, params, prompt) if tokenizer and params.detokenize else None
        self.samples = [Sample(self, index, sequence, text) for index, sequence in sequences.items()]
        self.unfinished = len(self.samples)

    def output(self, only_new: bool = False) -> RequestOutput:
        """The request so far or, with `only_new`, what its samples have gained since the last output."""
        first = self.samples[0].sequence
        prompt_is_scored = self.params.prompt_logprobs is not None and first.unscored_from is None
        if prompt_is_scored and self._prompt_logprobs is None:
            scored = zip(self.prompt.tokens[1:], first.prompt_scores, strict=True)
            self._prompt_logprobs = [None, *(_logprobs(token, score, self.tokenizer) for token, score in scored)]
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.tokens,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[sample.output(only_new) for sample in self.samples],
            finished=not self.unfinished,
            num_cached_tokens=first.cached_tokens or 0,
            metrics=RequestMetrics(**vars(self.metrics)),
            emulated=self._emulated,
        )
