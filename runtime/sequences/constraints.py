"""Which tokens a sequence may sample next. A mask depends only on the output before it, so every mode has the same."""

import time
from collections import abc, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runtime.model.chunk import mask_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A grammar's budget is in seconds of the engine thread's CPU time. A mask for which the parser must see every
# character takes about a tenth of its allowance, and a usual mask far less.
_LEAST_ALLOWANCE = 0.005
_ALLOWANCE_PER_TOKEN = 5e-7  # The allowance grows by this for each token of the vocabulary.
_RESERVE = 0.25
_MOST_CHARGED_AT_ONCE = 0.2


class ConstraintSpec(NamedTuple):
    """A request's constraints as plain values. A token must pass them all."""

    vocab_size: int
    allowed: bytes | None = None  # This mask applies at every position.
    bad_words: abc.Sequence[abc.Sequence[int]] = ()  # Each word's last token may not follow its others.
    grammar: str | None = None  # The grammar is in llguidance's format.
    eos_ids: abc.Sequence[int] = ()  # These tokens end a grammar's text.
    min_tokens: int = 0  # The text cannot end sooner, unless the grammar cannot go on.
    may_be_ambiguous: bool = False  # A grammar may be ambiguous if a user wrote its rules.


def mask_of(tokens: Iterable[int], vocab_size: int) -> bytes:
    bits = np.zeros(8 * mask_bytes(vocab_size), bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").tobytes()


def without(mask: bytes, tokens: Iterable[int]) -> bytes:
    fewer = bytearray(mask)
    for token in tokens:
        fewer[token // 8] &= ~(1 << token % 8)
    return bytes(fewer)


def _common(mask: bytes, other: bytes) -> bytes:
    return (np.frombuffer(mask, np.uint32) & np.frombuffer(other, np.uint32)).tobytes()


def short_error(message: str) -> str:
    """Shortens an error of llguidance's to one line. Such an error may quote a whole grammar before the cause."""
    cause = message.partition("<backtrace>")[0].replace("<non-verbose/>", "")
    words = cause.replace("NoExtensionBias", "no token can follow").split()
    return " ".join(word if len(word) <= 60 else word[:40] + "..." for word in words)[:500]


def has_too_many_items(matcher: "LLMatcher") -> bool:
    """Whether the matcher has failed at its limit on the parser's items in one mask."""
    return "Too many items" in matcher.get_error()


class Output(NamedTuple):
    """A sequence's output so far, without a copy: `tokens[start:end]`. Tokens before `committed` never change."""

    tokens: list[int]
    start: int
    committed: int
    end: int


class _Budget:
    """The time that a request's grammar may take, since every other request in the batch waits for its masks.

    Each mask adds an allowance to the balance, up to a reserve. llguidance's own limits count the parser's items, and
    an ambiguous grammar makes each of those slower as the output grows.
    """

    def __init__(self, vocab_size: int) -> None:
        self._allowance = max(_LEAST_ALLOWANCE, _ALLOWANCE_PER_TOKEN * vocab_size)
        self._balance = _RESERVE
        self.error: str | None = None  # The error is set once the budget is spent.

    def add_allowance(self) -> None:
        self._balance = min(_RESERVE, self._balance + self._allowance)

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Charges the block's time. One call cannot spend a full reserve, as the garbage collector may have run."""
        start = time.thread_time()
        yield
        self._balance -= min(time.thread_time() - start, _MOST_CHARGED_AT_ONCE)
        if self._balance < 0:
            self.error = (
                f"the grammar is past its budget of {self._allowance * 1000:.0f} ms a token; "
                "it may be ambiguous, or recursive where a repeat would do"
            )


class _GrammarState:
    """A matcher that follows one output, and goes back when drafts are rejected.

    llguidance cannot be interrupted within a mask, which in an ambiguous grammar can take a minute. So `compiled` has
    the grammar under rising limits on a mask's work, and the budget is checked before each higher limit is tried.
    """

    def __init__(self, compiled: abc.Sequence["LLMatcher"], eos_ids: abc.Sequence[int]) -> None:
        self._compiled = compiled
        self._eos_ids = frozenset(eos_ids)
        self.level = 0  # The limit in use is that of `compiled[level]`.
        self._matcher: LLMatcher | None = None
        self._read: list[int] = []  # The matcher has consumed these tokens of the output.
        self._settled = 0  # This many of the tokens in `_read` are known to be committed.
        self.error: str | None = None  # The error names the last limit of llguidance's that was met.

    def has_failed(self) -> bool:
        """Whether the matcher is in error. It is then dropped: it cannot recover, and a wrong draft may be to blame."""
        if self._matcher is None or not self._matcher.is_error():
            return False
        if has_too_many_items(self._matcher) and self.level + 1 < len(self._compiled):
            self.level += 1
        else:
            self.error = short_error(self._matcher.get_error())
        self._matcher = None
        return True

    def after(self, output: Output) -> "LLMatcher | None":
        """The matcher, moved to the end of `output`, or None if the output has left the grammar or has ended."""
        tokens, start, committed, end = output
        if self.has_failed() or self._matcher is None:
            self._matcher = self._compiled[self.level].deep_copy()
            self._read = []
            self._settled = 0
        matcher, read = self._matcher, self._read
        comparable = min(len(read), end - start)
        agreed = min(self._settled, comparable)
        while agreed < comparable and read[agreed] == tokens[start + agreed]:
            agreed += 1
        if agreed < len(read):
            matcher.rollback(len(read) - agreed)
            del read[agreed:]
        unread = tokens[start + agreed : end]
        if unread and self._eos_ids.isdisjoint(unread):
            read += unread[: matcher.try_consume_tokens(unread)]
        self._settled = min(len(read), committed - start)
        return None if self.has_failed() or len(read) < end - start else matcher


class Constraint:
    """Makes one sequence's masks. `compiled` is the spec's grammar, which is only copied, so requests can share it."""

    def __init__(self, spec: ConstraintSpec, compiled: abc.Sequence["LLMatcher"] = ()) -> None:
        self.spec = spec
        self._compiled = compiled
        self._mask_bytes = mask_bytes(spec.vocab_size)
        self._grammar = _GrammarState(compiled, spec.eos_ids) if compiled else None
        self._budget = _Budget(spec.vocab_size)  # A request's samples share one budget.
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in spec.bad_words:
            self._banned_after[tuple(before)].append(last)
        self._lengths_before = {len(before) for before in self._banned_after}

    def fresh(self) -> "Constraint":
        """A constraint for another sample of the same request."""
        other = copy(self)
        other._grammar = _GrammarState(self._compiled, self.spec.eos_ids) if self._compiled else None
        return other

    def mask(self, output: Output) -> bytes:
        """The mask for the token after `output`. After a draft that cannot be right, the mask may allow nothing."""
        mask = self.spec.allowed
        if self._grammar:
            by_grammar = self._grammar_mask(self._grammar, output)
            mask = by_grammar if mask is None else _common(mask, by_grammar)
        assert mask is not None
        for length in self._lengths_before:
            if length <= output.end - output.start:
                banned = self._banned_after.get(tuple(output.tokens[output.end - length : output.end]))
                mask = without(mask, banned) if banned else mask
        return mask

    def _grammar_mask(self, grammar: _GrammarState, output: Output) -> bytes:
        mask = self._mask_within_budget(grammar, output)
        if output.end - output.start >= self.spec.min_tokens:
            return mask
        without_eos = without(mask, self.spec.eos_ids)
        return without_eos if any(without_eos) else mask

    def _mask_within_budget(self, grammar: _GrammarState, output: Output) -> bytes:
        """The grammar's mask, which allows nothing if the output has left the grammar or the grammar has failed."""
        self._budget.add_allowance()
        tried_level = None
        while tried_level != grammar.level and not self._budget.error:
            tried_level = grammar.level
            with self._budget.charged():
                matcher = grammar.after(output)
                mask = matcher.compute_bitmask()[: self._mask_bytes] if matcher else b""
            if matcher and not grammar.has_failed():
                return mask
        return bytes(self._mask_bytes)

    def forced(self, output: Output) -> list[int]:
        """The tokens after `output` at which the grammar leaves no choice."""
        if self._grammar is None or self._budget.error:
            return []
        with self._budget.charged():
            matcher = self._grammar.after(output)
            return matcher.compute_ff_tokens() if matcher else []

    def dead_end(self, output: Output) -> str | None:
        """Why no token can follow `output`, if none can."""
        if self._grammar and (error := self._budget.error or self._grammar.error):
            return error
        return None if any(self.mask(output)) else "together they allow no token"
