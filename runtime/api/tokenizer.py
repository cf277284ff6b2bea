"""Text and conversations to token ids, with errors that name the cause."""

from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.engine.params import shown
from runtime.errors import first_line
from runtime.model.config import ModelConfig

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# These steer transformers itself, where the others are variables of the template.
_NOT_TEMPLATE_VARIABLES = {"chat_template", "conversation", "messages", "tools", "documents", "add_generation_prompt"}


class Tokenizer:
    def __init__(self, config: ModelConfig) -> None:
        from transformers import AutoTokenizer

        try:
            self._hf = AutoTokenizer.from_pretrained(config.folder, trust_remote_code=False)
            self._backend = self._hf.backend_tokenizer
        except Exception as error:  # the loaders raise many unrelated types
            raise ValueError(f"cannot load the tokenizer of {config.name}: {first_line(error)}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._context = config.context
        self.eos_token_id: int | None = self._hf.eos_token_id

    @classmethod
    def load(cls, config: ModelConfig) -> "Tokenizer | None":
        """None for a checkpoint that comes without one, and so takes token ids only."""
        return cls(config) if any((Path(config.folder) / name).exists() for name in _TOKENIZER_FILES) else None

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > 8 * self._context and len(text) > self._longest_token * self._context:
            raise ValueError(f"the prompt has {len(text)} characters, far beyond the context of {self._context} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: it has a lone surrogate at {error.start}") from None
        # The batch call is the one that releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Any, variables: Any = None) -> str:
        """The text of a conversation. It holds the template's own special tokens, so encode it without more."""
        if not isinstance(messages, list) or not messages:
            raise ValueError(f"messages must be a list of one or more messages, not {shown(messages)}")
        conversation = [_plain_message(message, index) for index, message in enumerate(messages)]
        variables = {} if variables is None else variables
        if not isinstance(variables, dict):
            raise ValueError(f"chat_template_kwargs must be an object, not {shown(variables)}")
        for name in variables.keys() & _NOT_TEMPLATE_VARIABLES:
            raise ValueError(f"chat_template_kwargs cannot set {name}")
        if not self._hf.chat_template:
            raise ValueError("this model has no chat template; give it a plain prompt")
        try:
            return self._hf.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True, **variables)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refused the messages: {first_line(error)}") from error


def _plain_message(message: Any, index: int) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"messages[{index}] must be an object with a role and content, not {shown(message)}")
    if message.get("tool_calls"):
        raise ValueError(f"messages[{index}] has tool_calls, which are not supported")
    content = message.get("content")
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError(f"messages[{index}] has a content part that is not text: {shown(part)}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of messages[{index}] must be text, not {shown(content)}")
    return {**message, "content": content}
