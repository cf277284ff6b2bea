"""Samples tokens with noise that is keyed by their position, and computes their logprobs.

The token at position p is the argmax of the processed logits plus Gumbel noise keyed by (noise seed, p).
So it is the same whichever batch, worker or mode computes it, and a draft is right exactly when it equals it.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.reference import scale_and_filter
from runtime.model.chunk import Chunk, Masks, SampledTokens, TokenScore
from runtime.model.decoder import Stage
from runtime.model.sampling.logits import LogitsEdits, Row, TokenHistory
from runtime.model.sampling.rule import NOISE_STRIDE, SamplingRule
from runtime.model.staging import Download, upload

LOGIT_ROWS = 256  # This many rows' logits exist at once, which is enough to pay for reading the head's weights.
_SORTED_ROWS = LOGIT_ROWS // 8  # Filtering a row by sorting takes about ten times its memory.
LEAST_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.
_ALIGNED_LOGITS = 4  # float32s in 16 bytes
_SETTINGS = struct.Struct("=Qifff")  # noise key, top_k, temperature, top_p, min_p
SETTINGS_WORDS = _SETTINGS.size // 4
_MASK = 2**64 - 1
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's multipliers


def noise_key(seed: int, position: int) -> int:
    """The key of one position's noise, which is SplitMix64's output number `position`."""
    x = (seed + position * NOISE_STRIDE) & _MASK
    x = ((x ^ (x >> 30)) * _MIXERS[0]) & _MASK
    x = ((x ^ (x >> 27)) * _MIXERS[1]) & _MASK
    return x ^ (x >> 31)


def noise_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """Computes `noise_key` on a device. int64 wraps as uint64 does, but its right shift must be masked."""

    def xor_shifted(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & (_MASK >> bits))

    stride, first, second = (constant - 2**64 for constant in (NOISE_STRIDE, *_MIXERS))
    x = seeds + positions * stride
    x = xor_shifted(x, 30) * first
    x = xor_shifted(x, 27) * second
    return xor_shifted(x, 31)


def settings_of(rule: SamplingRule, key: int) -> bytes:
    """Packs one row of the settings that `Kernels.sample` takes."""
    return _SETTINGS.pack(key, rule.top_k, rule.temperature, rule.top_p, rule.min_p)


def log_softmax(logits: Tensor) -> Tensor:
    """On a GPU, torch sums a row in an order that depends on its alignment. So rows are padded to align alike."""
    vocab_size = logits.shape[1]
    if logits.is_cuda and vocab_size % _ALIGNED_LOGITS:
        logits = F.pad(logits, (0, -vocab_size % _ALIGNED_LOGITS), value=-torch.inf)
    return logits.log_softmax(1)[:, :vocab_size]


def _processed_logprobs(logits: Tensor, settings: Tensor, tokens: Tensor, rules: Sequence[SamplingRule]) -> Tensor:
    """The logprobs of the distributions that `tokens` were sampled from. A greedy row has no temperature or filter.

    This overwrites the logits, so that it stays within the memory that is planned for sampling.
    """
    temperature = settings.view(torch.float32)[:, 3:4]
    if not any(rule.top_k or rule.top_p < 1 or rule.min_p for rule in rules):  # No row needs sorting.
        logits.sub_(logits.amax(1, keepdim=True))
        return log_softmax(logits.div_(temperature.where(temperature > 0, 1)))
    for first in range(0, len(logits), _SORTED_ROWS):
        part = slice(first, first + _SORTED_ROWS)
        scaled, is_kept = scale_and_filter(logits[part], settings[part])
        is_kept.scatter_(1, tokens[part].long()[:, None], True)  # A tuned kernel may round a cut-off the other way.
        logits[part] = scaled.where(is_kept | (temperature[part] == 0), -torch.inf)
    return log_softmax(logits)


def _score(logprobs: Tensor, tokens: Tensor, top: int) -> Tensor:
    """Packs each token's rank, the `top` tokens, its logprob and their logprobs into one flat int32 tensor."""
    logprobs = logprobs.clamp_(min=LEAST_LOGPROB)
    own = logprobs.gather(1, tokens.long()[:, None])
    rank = (logprobs > own).sum(1, keepdim=True, dtype=torch.int32) + 1
    top_logprobs, top_tokens = logprobs.topk(top)
    return torch.cat([rank, top_tokens.int(), own.view(torch.int32), top_logprobs.view(torch.int32)], dim=1).flatten()


def _upload_masks(masks: Masks, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each row's choice of mask, and the distinct masks' words, as `Kernels.mask` takes them."""
    words = upload(array("i", b"".join(masks.distinct)), device)
    return upload(array("i", masks.chosen), device), words.view(len(masks.distinct), -1)


class Ranking(NamedTuple):
    """Asks for each row's sample and its runners-up under the same noise: `ranks` tokens in all."""

    ranks: int
    excluded: Sequence[int]  # for each row: a token to leave out, or -1


class Samples:
    """Launches the sampling of one forward. `tokens` can feed the next forward at once; only `read` waits for it."""

    def __init__(
        self,
        stage: Stage,
        history: TokenHistory,
        hidden: Tensor,
        chunks: Sequence[Chunk],
        last_samples: Tensor | None = None,
        masks: Masks | None = None,
        with_probabilities: bool = False,
        ranking: Ranking | None = None,
    ) -> None:
        """`hidden` is [tokens, hidden_size]. A drafter asks for its tokens `with_probabilities`."""
        self._stage = stage
        self._history = history
        self._chunks = chunks
        self._with_probabilities = with_probabilities
        self._ranking = ranking
        self._most_logprobs = max([0] + [chunk.rule.logprobs or 0 for chunk in chunks])
        self.probabilities: list[Tensor] = []  # float32, one tensor for each LOGIT_ROWS tokens
        self._scores: list[Tensor] = []  # from `_score`: the sampled tokens', and then the prompts'
        self._masks = _upload_masks(masks, hidden.device) if masks and masks.distinct else None
        history.record(chunks, last_samples)
        ends = list(accumulate([len(chunk.tokens) for chunk in chunks]))  # where each chunk's rows end in `hidden`
        self.tokens = self._sample(hidden, ends)
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.scored:
                self._score_prompt(chunk, hidden[end - len(chunk.tokens) : end])

    def _sample(self, hidden: Tensor, ends: list[int]) -> Tensor:
        indices = array("i")
        rows: list[Row] = []
        for chunk, end in zip(self._chunks, ends, strict=True):
            for back in reversed(range(chunk.sampled)):
                indices.append(end - 1 - back)
                rows.append((chunk, chunk.end - back))
        if not rows:
            return hidden.new_empty(0, dtype=torch.int32)
        if len(rows) < len(hidden):
            hidden = hidden[upload(indices, hidden.device)]
        parts = [slice(first, first + LOGIT_ROWS) for first in range(0, len(rows), LOGIT_ROWS)]
        tokens = [self._sample_part(hidden[part], rows[part], part) for part in parts]
        return torch.cat(tokens) if len(tokens) > 1 else tokens[0]

    def _sample_part(self, hidden: Tensor, rows: Sequence[Row], part: slice) -> Tensor:
        """Samples at most LOGIT_ROWS tokens. `part` is where they stand among the forward's."""
        stage = self._stage
        rules = [chunk.rule for chunk, _ in rows]
        logits = stage.logits_to_sample(hidden, rules)
        settings = array("i")
        to_score = array("i")
        edits = None
        for row, (chunk, position) in enumerate(rows):
            rule = chunk.rule
            settings.frombytes(settings_of(rule, noise_key(rule.noise_seed, position)))
            if rule.logprobs is not None:
                to_score.append(row)
            for processor in rule.processors:
                edits = edits or LogitsEdits(rows, logits.shape[1])
                processor.apply(edits, row, position - rule.prompt_len)
        scored_rules = [rules[row] for row in to_score]
        scores_processed = any(rule.processed_logprobs for rule in scored_rules)  # An engine's rules agree on this.
        scored_rows = upload(to_score, hidden.device) if 0 < len(to_score) < len(rows) else slice(None)
        if to_score and not scores_processed:
            logprobs = log_softmax(logits[scored_rows])
        if edits:
            edits.apply(logits, stage.kernels, self._history)
        if self._masks:
            chosen, words = self._masks
            stage.kernels.mask(logits, chosen[part], words)
        device_settings = upload(settings, hidden.device).view(-1, SETTINGS_WORDS)
        if scores_processed:
            edited = logits[scored_rows].clone()  # Sampling may overwrite the logits.
        if self._ranking:
            excluded = upload(array("i", self._ranking.excluded[part]), hidden.device)
            ranked = stage.rank_drafts(logits, device_settings, self._ranking.ranks, excluded)
            tokens, probabilities = map(torch.flatten, ranked)
            self.probabilities.append(probabilities)
        elif self._with_probabilities:
            tokens, probabilities = stage.sample_drafts(logits, device_settings)
            self.probabilities.append(probabilities)
        else:
            tokens = stage.sample(logits, device_settings, rules)
        if to_score:
            scored_tokens = tokens[scored_rows].clamp(min=0)
            if scores_processed:
                logprobs = _processed_logprobs(edited, device_settings[scored_rows], scored_tokens, scored_rules)
            self._scores.append(_score(logprobs, scored_tokens, self._most_logprobs))
        return tokens

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> None:
        """`hidden` has the chunk's own rows. The row before a token gives its logprob."""
        first_row = chunk.scored_from - 1 - chunk.start
        for done in range(0, len(chunk.scored), LOGIT_ROWS):
            tokens = upload(array("i", chunk.scored[done : done + LOGIT_ROWS]), hidden.device)
            logits = self._stage.logits(hidden.narrow(0, first_row + done, len(tokens)))
            self._scores.append(_score(log_softmax(logits), tokens, chunk.rule.prompt_logprobs or 0))

    def all_probabilities(self) -> Tensor:
        return torch.cat(self.probabilities) if len(self.probabilities) > 1 else self.probabilities[0]

    def send(self) -> "Samples":
        """Starts the step's one copy to the host, of the tokens and their scores. It must come before any `read`."""
        self._download = Download(torch.cat([self.tokens, *self._scores]) if self._scores else self.tokens)
        return self

    def read(self) -> SampledTokens:
        packed = self._download.wait()
        words = packed.tolist()
        if not self._scores:
            return SampledTokens(words)
        floats = packed.view(torch.float32).tolist()
        at = len(self.tokens)

        def next_score(stored: int, wanted: int) -> TokenScore:
            """Unpacks one token from `_score`, which has `stored` alternatives of which the first are `wanted`."""
            nonlocal at
            rank_at = at
            logprob_at = rank_at + 1 + stored
            at = logprob_at + 1 + stored
            top_tokens = words[rank_at + 1 : logprob_at][:wanted]
            top_logprobs = floats[logprob_at + 1 : at][:wanted]
            return TokenScore(floats[logprob_at], words[rank_at], top_tokens, top_logprobs)

        scores = []
        prompt_scores = []
        for chunk in self._chunks:
            if (wanted := chunk.rule.logprobs) is not None:
                scores += [next_score(self._most_logprobs, wanted) for _ in range(chunk.sampled)]
        for chunk in self._chunks:
            wanted = chunk.rule.prompt_logprobs or 0
            prompt_scores += [next_score(wanted, wanted) for _ in chunk.scored]
        return SampledTokens(words[: len(self.tokens)], scores, prompt_scores)

    def read_with_logprobs(self) -> tuple[list[int], list[float]]:
        """Reads the tokens and their logprobs faster than `read`. Every rule must have `logprobs=0` and no more."""
        packed = self._download.wait()
        count = len(self.tokens)
        logprobs = packed.view(torch.float32)[count + 1 : 3 * count : 2]  # A rank and a logprob follow for each token.
        return packed[:count].tolist(), logprobs.tolist()
