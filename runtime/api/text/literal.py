"""Encodes a text that mixes a template's special tokens with users' words, which may spell special tokens too."""

import itertools
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

import tokenizers

from runtime.api.text.tokenizer import Tokenizer, encode_with


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts, as a tokenizer does. With no texts it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class LiteralEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special = any_of(tokenizer.special_tokens.values())
        self._marker = secrets.token_hex(16)
        self._control_tokens = set(tokenizer.special_tokens)
        model = tokenizer.backend.model
        if getattr(model, "unk_token", None) and not getattr(model, "byte_fallback", False):
            self._control_tokens.discard(tokenizer.hf.unk_token_id)  # A rare character in plain text is unknown too.

    def specials_among(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._control_tokens]

    @cached_property
    def _marked_backend(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer in which a special token must follow a random marker, and a map to the real ids."""
        backend: Any = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        added = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        marked = {
            index: tokenizers.AddedToken(
                self._marker + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for index, token in added.items()
        }
        backend.add_tokens(list(marked.values()))
        return backend, {backend.token_to_id(token.content): index for index, token in marked.items()}

    def encode(self, text: str, starts: Collection[int], add_special_tokens: bool = False) -> list[int]:
        """Encodes a text in which a special token counts only if it begins at one of the offsets `starts`."""
        backend, real_ids = self._marked_backend
        cuts = [0, *sorted(starts), len(text)]
        marked = self._marker.join(text[start:end] for start, end in itertools.pairwise(cuts))
        tokens = encode_with(backend, marked)
        if merged := self.specials_among(tokens):
            special = self._tokenizer.special_tokens[merged[0]]
            raise ValueError(f"the text holds {special!r}, which this tokenizer cannot spell as plain text")
        if add_special_tokens:
            tokens = encode_with(backend, marked, add_special_tokens=True)
        return [real_ids.get(token, token) for token in tokens]

    def encode_prompt(self, text: str, literal_spans: list[tuple[int, int]]) -> list[int]:
        """Encodes a whole prompt, in which a special token counts only if it lies wholly outside `literal_spans`."""
        tokens = self._tokenizer.encode(text)
        edges = [0, *itertools.chain.from_iterable(literal_spans), len(text)]
        other_spans = zip(edges[::2], edges[1::2], strict=True)
        starts = [match.start() for span in other_spans for match in self.special.finditer(text, *span)]
        added_by_the_tokenizer = self.specials_among(self._tokenizer.encode(""))
        if len(self.specials_among(tokens)) == len(starts) + len(added_by_the_tokenizer):
            return tokens
        return self.encode(text, starts, add_special_tokens=True)
