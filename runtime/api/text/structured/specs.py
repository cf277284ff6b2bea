"""A request's constraints, as the engine takes them."""

from runtime.api.text.reply_form import ReplyForm
from runtime.api.text.structured.grammars import grammar_for
from runtime.api.text.tokenizer import Tokenizer
from runtime.model.chunk import mask_bytes
from runtime.model.sampling.params import SamplingParams, wanted_structure
from runtime.sequences.constraints import ConstraintSpec, mask_of, without

_NEVER = 2**31  # No sequence reaches this `min_tokens`.


def _tokens_of(words: list[str], tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    """Each word's tokens at the start of a text, and after a space. As in vLLM, other spellings are not banned."""
    spellings = []
    for word in words:
        text = word.lstrip(" ") or word
        bare = tokenizer.encode(text, add_special_tokens=False)
        spaced = tokenizer.encode(" " + text, add_special_tokens=False)
        spellings += [bare] if spaced[1:] == bare else [bare, spaced]  # A space may be a token of its own.
    return [tokens for tokens in spellings if tokens and max(tokens) < vocab_size]


def spec_for(
    params: SamplingParams, form: ReplyForm, tokenizer: Tokenizer | None, vocab_size: int, eos_tokens: list[int]
) -> ConstraintSpec | None:
    """The request's constraints, or None if it has none. Only `allowed_token_ids` needs no tokenizer."""
    wanted = wanted_structure(params)
    grammar = grammar_for(wanted, form, tokenizer.special_tokens) if tokenizer else None
    if not (grammar or params.allowed_token_ids or params.bad_words):
        return None
    words = _tokens_of(list(params.bad_words), tokenizer, vocab_size) if tokenizer and params.bad_words else []
    allowed = mask_of(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else None
    if params.bad_words:
        every_token = b"\xff" * mask_bytes(vocab_size)
        one_token_words = [word[0] for word in words if len(word) == 1]
        allowed = without(allowed or every_token, one_token_words)
    eos_ids = [token for token in eos_tokens if token < vocab_size]
    if grammar and not eos_ids:
        raise ValueError("a constraint needs an end-of-sequence token, and this model names none")
    min_tokens = _NEVER if params.ignore_eos else params.min_tokens
    longer_words = [word for word in words if len(word) > 1]
    may_be_ambiguous = wanted is not None and wanted.grammar is not None
    return ConstraintSpec(vocab_size, allowed, longer_words, grammar, eos_ids, min_tokens, may_be_ambiguous)
