"""Compiles grammars for one vocabulary. Any thread may call, and llguidance works without the GIL."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from runtime.api.text.structured.depth import on_a_deep_stack
from runtime.api.text.tokenizer import Tokenizer, encode_with
from runtime.sequences.constraints import Constraint, ConstraintSpec, has_too_many_items, short_error, without

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_GRAMMARS_KEPT = 64
# Limits on the Earley parser's items. The time that they take has its own budget, in `sequences/constraints.py`.
_MAX_ITEMS_IN_A_ROW = 8192  # The limit on alternatives that are open at one place.
_ITEMS_IN_A_MASK = 50_000  # A vocabulary that is larger than this gets one item for each token.
_RISING_ITEMS_IN_A_MASK = (2_000, 8_000, 32_000, 128_000, 512_000)  # An ambiguous grammar tries these in turn.
# Each mask asks for the tokens of all the forced text, so only this much, more than a round drafts, is encoded exactly.
_NEAR_CHARACTERS = 512
_PREFIX = "\x02"  # This prefix joins no token, and takes the space that SentencePiece puts before a text.
_SPECIAL = b"\xff"  # In llguidance, a special token's bytes begin with this.


class _Vocabulary:
    """The tokenizer as llguidance asks for it, with the bytes that our own text is made of.

    llguidance's own adapter takes any added token in angle brackets for a special one, such as Gemma's `<b>`, and
    turns a constant that quotes a special token into that token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = tokenizer
        # The prefix is used only where it is needed, since it can split `_word` as the tokenizer never would.
        adds_a_space = tokenizer.bytes_of_all(encode_with(tokenizer.backend, "a")) != b"a"
        self._prefix = _PREFIX if adds_a_space else ""
        self._prefix_tokens = len(encode_with(tokenizer.backend, self._prefix))
        special = tokenizer.special_tokens.keys() | eos_ids
        self.tokens = [tokenizer.spell(token) for token in range(vocab_size)]
        for token, spelled in enumerate(self.tokens):
            if token in special or not spelled:  # A token with no bytes only pads the model's vocabulary.
                self.tokens[token] = _SPECIAL + (spelled or f"<[{token}]>".encode())
        self.eos_token_id = eos_ids[0]
        self.compiled: LLTokenizer | None = None  # llguidance calls this object while the next line builds it.
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=eos_ids)

    def __call__(self, text: bytes | str) -> list[int]:
        """The tokens of forced text. Its beginning gets the tokenizer's own, provided that they spell it exactly."""
        text = text if isinstance(text, str) else text.decode()
        near = text[:_NEAR_CHARACTERS]
        far = text[_NEAR_CHARACTERS:]
        tokens = encode_with(self._tokenizer.backend, self._prefix + near)[self._prefix_tokens :]
        if self.compiled is None:
            return tokens
        if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) != near.encode():
            return self.compiled.greedy_tokenize(text)
        return tokens + self.compiled.greedy_tokenize(far)


class Compiler:
    def __init__(self, load_tokenizer: Callable[[], Tokenizer | None]) -> None:
        self._load_tokenizer = load_tokenizer
        self._loading = threading.Lock()
        self._vocabulary: _Vocabulary | None = None
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def constraint(self, spec: ConstraintSpec) -> Constraint:
        """The constraint for a spec. Raises ValueError if the spec's grammar cannot be enforced."""
        if spec.grammar is None:
            return Constraint(spec)
        item_limits = _RISING_ITEMS_IN_A_MASK if spec.may_be_ambiguous else (max(_ITEMS_IN_A_MASK, spec.vocab_size),)
        return Constraint(spec, self._compiled(spec.grammar, spec.vocab_size, tuple(spec.eos_ids), item_limits))

    def _vocabulary_of(self, vocab_size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
        """llguidance's tokenizer, which the first call builds in about a second. The arguments never change."""
        with self._loading:
            if self._vocabulary is None:
                tokenizer = self._load_tokenizer()
                assert tokenizer is not None
                self._vocabulary = _Vocabulary(tokenizer, vocab_size, list(eos_ids))
        assert self._vocabulary.compiled is not None
        return self._vocabulary.compiled

    def _compile(
        self, grammar: str, vocab_size: int, eos_ids: tuple[int, ...], item_limits: tuple[int, ...]
    ) -> list["LLMatcher"]:
        """A matcher for each limit on the items in a mask."""
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._vocabulary_of(vocab_size, eos_ids)

        def limited_to(items: int) -> "LLMatcher":
            limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_A_ROW, step_max_items=items, verbose_errors=False)
            return on_a_deep_stack(lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=limits))

        first = limited_to(item_limits[0])
        trial = _after_a_trial(first, eos_ids)
        may_pass_a_higher_limit = has_too_many_items(trial) and len(item_limits) > 1
        if trial.is_error() and not may_pass_a_higher_limit:
            raise ValueError(f"the constraint cannot be enforced: {short_error(trial.get_error())}")
        return [first, *map(limited_to, item_limits[1:])]


def _after_a_trial(matcher: "LLMatcher", eos_ids: tuple[int, ...]) -> "LLMatcher":
    """A copy of the matcher that has taken a first token and rolled it back. Some faults show only then."""
    first_mask = without(matcher.compute_bitmask(), eos_ids)
    trial = matcher.deep_copy()
    allowed = np.flatnonzero(np.unpackbits(np.frombuffer(first_mask, np.uint8), bitorder="little"))
    trial.rollback(trial.try_consume_tokens(allowed[:1].tolist()))
    return trial
