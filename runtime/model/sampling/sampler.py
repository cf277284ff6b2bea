"""SampledTokens tokens on position-keyed noise, and scores them. Nothing here waits for the device.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by (noise seed, p).
So it is the same whichever batch, worker or mode computes it, and a draft is right exactly when it equals it.
"""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.model.chunk import Chunk, Masks, SampledTokens, TokenScore
from runtime.model.decoder import Stage
from runtime.model.sampling.logits import LogitsEdits, Row, TokenHistory
from runtime.model.sampling.rule import NOISE_STRIDE, SamplingRule
from runtime.model.staging import Download, upload

LOGIT_ROWS = 256  # whose logits exist at once: enough to pay for reading the head's weights
LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
_SETTINGS = struct.Struct("=Qifff")
_MASK = 2**64 - 1
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def noise_key(seed: int, position: int) -> int:
    """SplitMix64's output number `position`."""
    x = seed + position * NOISE_STRIDE & _MASK
    x = (x ^ x >> 30) * _MIXERS[0] & _MASK
    x = (x ^ x >> 27) * _MIXERS[1] & _MASK
    return x ^ x >> 31


def noise_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """`noise_key` on a device. All are int64, which wraps as unsigned numbers do, but shifts its sign in."""

    def folded(x: Tensor, bits: int) -> Tensor:
        return x ^ (x >> bits & _MASK >> bits)

    stride, first, second = (constant - 2**64 for constant in (NOISE_STRIDE, *_MIXERS))
    x = folded(seeds + positions * stride, 30) * first
    return folded(folded(x, 27) * second, 31)


def settings_of(rule: SamplingRule, key: int) -> bytes:
    """A row of what `Kernels.sample` takes."""
    return _SETTINGS.pack(key, rule.top_k, rule.temperature, rule.top_p, rule.min_p)


def _score(logprobs: Tensor, tokens: Tensor, top: int) -> Tensor:
    """Flat int32; each row is rank, the `top` tokens, then the float32 bits of its own logprob and theirs."""
    logprobs = logprobs.clamp_(min=LEAST_LOGPROB)
    own = logprobs.gather(1, tokens.long()[:, None])
    rank = (logprobs > own).sum(1, keepdim=True, dtype=torch.int32) + 1
    top_logprobs, top_tokens = logprobs.topk(top)
    return torch.cat([rank, top_tokens.int(), own.view(torch.int32), top_logprobs.view(torch.int32)], dim=1).flatten()


class Samples:
    """One forward's draws. `tokens` can feed the next forward at once; `read` waits for the device."""

    def __init__(
        self,
        stage: Stage,
        histories: TokenHistory,
        hidden: Tensor,
        chunks: Sequence[Chunk],
        unread: Tensor | None = None,
        masks: Masks | None = None,
        rated: bool = False,
    ) -> None:
        """If `rated`, as a drafter's draws are, they come with their `probabilities`."""
        self._chunks, self._histories, self._rated = chunks, histories, rated
        self.probabilities: list[Tensor] = []  # float32, in pieces
        self._masks: tuple[Tensor, Tensor] | None = None  # as `Kernels.mask` takes them
        if masks and masks.distinct:
            words = upload(array("i", b"".join(masks.distinct)), hidden.device)
            self._masks = upload(array("i", masks.chosen), hidden.device), words.view(len(masks.distinct), -1)
        histories.record(chunks, unread)
        self._scores: list[Tensor] = []
        self._top = max((chunk.rule.logprobs or 0 for chunk in chunks), default=0)
        self._download: Download | None = None
        rows, prompts, end = array("i"), [], 0
        for chunk in chunks:
            end += len(chunk.tokens)
            rows.extend(range(end - chunk.sampled, end))
            if chunk.scored:
                prompts.append((chunk, end - (chunk.end - chunk.scored_from) - 1))
        self.tokens = hidden.new_empty(0, dtype=torch.int32)
        if rows:
            wanted = hidden if len(rows) == len(hidden) else hidden[upload(rows, hidden.device)]
            draws = [(chunk, chunk.end - back) for chunk in chunks for back in reversed(range(chunk.sampled))]
            slices = [slice(first, first + LOGIT_ROWS) for first in range(0, len(draws), LOGIT_ROWS)]
            drawn = [self._draw(stage, wanted[part], draws[part], part) for part in slices]
            self.tokens = torch.cat(drawn) if len(drawn) > 1 else drawn[0]
        for chunk, first_row in prompts:
            for done in range(0, len(chunk.scored), LOGIT_ROWS):
                tokens = upload(array("i", chunk.scored[done : done + LOGIT_ROWS]), hidden.device)
                logits = stage.logits(hidden.narrow(0, first_row + done, len(tokens)))
                self._scores.append(_score(logits.log_softmax(1), tokens, chunk.rule.prompt_logprobs or 0))

    def _draw(self, stage: Stage, hidden: Tensor, draws: Sequence[Row], part: slice) -> Tensor:
        """`part` is where these draws stand among the forward's."""
        device, rules = hidden.device, [chunk.rule for chunk, _ in draws]
        logits = stage.logits_to_draw(hidden, rules)
        settings = array("i")
        to_score = array("i")
        edits = None
        for row, (chunk, position) in enumerate(draws):
            rule = chunk.rule
            settings.frombytes(settings_of(rule, noise_key(rule.noise_seed, position)))
            if rule.logprobs is not None:
                to_score.append(row)
            for processor in rule.processors:
                edits = edits or LogitsEdits(draws, logits.shape[1])
                processor.apply(edits, row, position - rule.prompt_len)
        if to_score:
            scored_rows = upload(to_score, device) if len(to_score) < len(draws) else slice(None)
            raw_logprobs = logits[scored_rows].log_softmax(1)
        if edits:
            edits.apply(logits, stage.kernels, self._histories)
        if self._masks:
            chosen, words = self._masks
            stage.kernels.mask(logits, chosen[part], words)
        on_device = upload(settings, device).view(-1, 6)
        if self._rated:
            tokens, probabilities = stage.draw_rated(logits, on_device)
            self.probabilities.append(probabilities)
        else:
            tokens = stage.draw(logits, on_device, rules)
        if to_score:
            self._scores.append(_score(raw_logprobs, tokens[scored_rows].clamp(min=0), self._top))
        return tokens

    def send(self) -> "Samples":
        """Starts the step's one read-back: the draws and their scores."""
        self._download = Download(torch.cat([self.tokens, *self._scores]) if self._scores else self.tokens)
        return self

    def _wait(self) -> Tensor:
        assert self._download is not None, "send() comes first"
        return self._download.wait()

    def read(self) -> SampledTokens:
        packed, at = self._wait(), len(self.tokens)
        words = packed.tolist()
        if not self._scores:
            return SampledTokens(words)
        floats = packed.view(torch.float32).tolist()

        def take(stored: int, wanted: int) -> TokenScore:
            """The next of `_score`'s rows."""
            nonlocal at
            rank, own = at, at + 1 + stored
            at += 2 + 2 * stored
            return TokenScore(
                floats[own], words[rank], words[rank + 1 : rank + 1 + wanted], floats[own + 1 : own + 1 + wanted]
            )

        scores, prompt_scores = [], []
        for chunk in self._chunks:
            if (wanted := chunk.rule.logprobs) is not None:
                scores += [take(self._top, wanted) for _ in range(chunk.sampled)]
        for chunk in self._chunks:
            wanted = chunk.rule.prompt_logprobs or 0
            prompt_scores += [take(wanted, wanted) for _ in chunk.scored]
        return SampledTokens(words[: len(self.tokens)], scores, prompt_scores)

    def read_with_logprobs(self) -> tuple[list[int], list[float]]:
        """Quicker than `read`, where every draw asked for its logprob and nothing else was asked."""
        packed, count = self._wait(), len(self.tokens)
        return packed[:count].tolist(), packed.view(torch.float32)[count + 1 : 3 * count : 2].tolist()
