"""Text to token ids, and each token back to its bytes."""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, pre_tokenizers

from runtime.errors import ContextLengthError, first_line
from runtime.model.config import ModelConfig
from runtime.stored import check_types, read_json

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
# Every Mistral model with the Tekken vocabulary was trained on text split by this pattern. Some tokenizer.json files
# of theirs have another, and copies of those models often leave out the tekken.json that has the right one.
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# transformers' conversion of a tekken.json leaves out the token that Mistral's own tokenizer begins a text with.
_TEKKEN_ENDS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_TEKKEN_LANDMARKS = {3: "[INST]", 4: "[/INST]", 1032: "Ġ", 1278: "Ġthe"}  # These tokens identify the vocabulary.
_USUAL_TOKEN_CHARACTERS = 4  # A text with no more than this for each token of the context is simply encoded.
_PIECE_CHARACTERS = 16384  # A very long text is counted in pieces of this size.
_TOKENS_ADDED_BY_A_CUT = 32  # A cut between two pieces adds at most this many tokens.


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode: it has a lone surrogate at {error.start}") from None


def _tekken_pattern(folder: Path, backend: Any) -> str | None:
    """The pattern that a Mistral model's text was split by in training. None for any other tokenizer."""
    if (path := folder / "tekken.json").exists():
        check_types(tekken := read_json(path), {"config": dict[str, Any]}, path)
        check_types(settings := tekken.get("config", {}), {"pattern": str}, path)
        if "pattern" in settings:
            return settings["pattern"]
    is_tekken = all(backend.id_to_token(index) == token for index, token in _TEKKEN_LANDMARKS.items())
    return _TEKKEN_PATTERN if is_tekken else None


def _processor_template(folders: list[str]) -> str | None:
    """The chat template in a processor's files, which is the only one that some vision checkpoints have."""
    for path in filter(Path.exists, (Path(folder, name) for folder in folders for name in _PROCESSOR_FILES)):
        check_types(stored := read_json(path), {"chat_template": str | None}, path)
        if template := stored.get("chat_template"):
            return template
    return None


class Tokenizer:
    def __init__(self, hf: Any, context: int, tekken_pattern: str | None = None) -> None:
        """`hf` is transformers' tokenizer. With a `tekken_pattern`, that replaces its own way of splitting text."""
        self.hf = hf
        self.backend = hf.backend_tokenizer
        self.tekken_pattern = tekken_pattern
        if tekken_pattern:
            split = pre_tokenizers.Split(Regex(tekken_pattern), "isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self.backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        self.backend.no_truncation()
        self.backend.no_padding()
        self._context = context
        self.eos_token_id: int | None = self.hf.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self._bytes_after_a_word = cache(self.spell)

    @classmethod
    def load(cls, config: ModelConfig) -> "Tokenizer | None":
        """The checkpoint's tokenizer, or None if it has none and so takes only token ids. A LoRA's own comes first."""
        folders = [config.tokenizer_folder] if config.tokenizer_folder else [config.lora_folder, config.folder]
        for folder in filter(None, folders):
            if any((Path(folder) / name).exists() for name in _TOKENIZER_FILES):
                return cls._read(config, folder)
        if config.tokenizer_folder:
            raise ValueError(f"the tokenizer {config.tokenizer_folder} has none of {', '.join(_TOKENIZER_FILES)}")
        if config.chat_template:
            raise ValueError(f"{config.name} has no tokenizer, which chat_template needs")
        return None

    @classmethod
    def _read(cls, config: ModelConfig, folder: str) -> "Tokenizer":
        from transformers import AutoTokenizer

        settings: dict[str, Any] = {"mistral_format": False}  # Mistral's own tokenizer class has no backend.
        if config.tekken_pattern:
            settings["fix_mistral_regex"] = False  # The pattern is set here, so transformers need not warn of it.
        if [name for name in _TOKENIZER_FILES if Path(folder, name).exists()] == ["tekken.json"]:
            settings |= _TEKKEN_ENDS
        try:
            hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)
            pattern = _tekken_pattern(Path(folder), hf.backend_tokenizer) if config.tekken_pattern else None
            tokenizer = cls(hf, config.context, pattern)
        except Exception as error:  # The loaders raise many unrelated types.
            raise ValueError(f"cannot load the tokenizer of {config.name}: {first_line(error)}") from error
        hf.chat_template = config.chat_template or hf.chat_template or _processor_template([folder, config.folder])
        return tokenizer

    @classmethod
    def from_json(cls, text: str, context: int) -> "Tokenizer":
        """Rebuilds a tokenizer from `backend.to_str()`, with no chat template, in a process that lacks its folder."""
        from transformers import PreTrainedTokenizerFast

        return cls(PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(text)), context)

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        if len(text) > _USUAL_TOKEN_CHARACTERS * self._context and self._is_beyond_the_context(text):
            raise ContextLengthError(
                f"the prompt has {len(text)} characters, far beyond the context of {self._context} tokens"
            )
        return encode_with(self.backend, text, add_special_tokens)

    def _is_beyond_the_context(self, text: str) -> bool:
        """Whether a text surely exceeds the context. The work grows with the context, and not with the text."""
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            tokens += len(encode_with(self.backend, text[start : start + _PIECE_CHARACTERS])) - _TOKENS_ADDED_BY_A_CUT
            is_unusually_long = start > 2 * _USUAL_TOKEN_CHARACTERS * self._context
            # The first test spares most prompts the search for the longest token.
            is_past_any_count = is_unusually_long and start > self._longest_token * self._context
            if tokens >= self._context or is_past_any_count:
                return True
        return False

    def bytes_of(self, token: int, opening: bool = False) -> bytes:
        """The bytes that a token adds to a text. One that is `opening` the text loses SentencePiece's space."""
        return self.spell(token, opening) if opening else self._bytes_after_a_word(token)

    def bytes_of_all(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._bytes_after_a_word, tokens))

    def decode(self, tokens: list[int]) -> str:
        """The text of these tokens, with special tokens spelled out."""
        opening = self.bytes_of(tokens[0], opening=True) if tokens else b""
        return (opening + self.bytes_of_all(tokens[1:])).decode(errors="replace")

    @cached_property
    def _a_word(self) -> list[int]:
        """A token is decoded after this word, so that SentencePiece keeps its leading space."""
        return encode_with(self.backend, "a")

    @cached_property
    def _a_word_length(self) -> int:
        return len(self.backend.decode(self._a_word, skip_special_tokens=False))

    @cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        """The byte that each symbol of a byte-level vocabulary stands for. Any other vocabulary has no such symbols."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        decoder = self.backend.decoder
        is_byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
        return {symbol: byte for byte, symbol in bytes_to_unicode().items()} if is_byte_level else {}

    def spell(self, token: int, opening: bool = False) -> bytes:
        """Works out what `bytes_of` returns. Nothing is cached, which suits one pass over the whole vocabulary."""
        before = [] if opening else self._a_word
        text = self.backend.decode([*before, token], skip_special_tokens=False)
        if "\ufffd" in text:  # The token is part of a character, so only its vocabulary entry shows its bytes.
            piece = self.backend.id_to_token(token)
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if set(piece) <= self._byte_alphabet.keys():
                return bytes(self._byte_alphabet[symbol] for symbol in piece)
        return text[self._a_word_length if before else 0 :].encode()


def encode_with(backend: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
