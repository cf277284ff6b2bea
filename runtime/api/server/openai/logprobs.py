"""Logprobs in OpenAI's two forms, and in vLLM's for a prompt."""

import codecs
from collections.abc import Sequence
from typing import Any

from runtime.api.outputs import Logprob

Scored = tuple[int, dict[int, Logprob] | None]  # a token and its logprobs, of which a prompt's first has none
_COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def likeliest(entries: dict[int, Logprob], top: int) -> dict[int, Logprob]:
    return dict(sorted(entries.items(), key=lambda pair: pair[1].rank)[:top])


def _own_and_likeliest(token: int, entries: dict[int, Logprob], top: int) -> dict[int, Logprob]:
    return {token: entries[token]} | likeliest(entries, top)


def _name(token: int, spelled: bytes | None) -> str:
    """A token's name in a reply. Part of a character has no text, so it is named by its bytes, as OpenAI does."""
    if spelled is None:
        return f"token_id:{token}"
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _by_name(entries: dict[int, Logprob]) -> dict[str, float]:
    """The logprobs by token name. If two tokens have the same text, the later one is named by its id."""
    named: dict[str, float] = {}
    for token, entry in entries.items():
        name = _name(token, entry.token_bytes)
        named[f"token_id:{token}" if name in named else name] = entry.logprob
    return named


def chat_logprobs(rows: Sequence[tuple[int, dict[int, Logprob]]], top: int) -> dict[str, Any]:
    def described(token: int, entry: Logprob) -> dict[str, Any]:
        spelled = None if entry.token_bytes is None else list(entry.token_bytes)
        return {"token": _name(token, entry.token_bytes), "logprob": entry.logprob, "bytes": spelled}

    content = []
    for token, entries in rows:
        alternatives = [described(other, entry) for other, entry in likeliest(entries, top).items()]
        content.append(described(token, entries[token]) | {"top_logprobs": alternatives})
    return {"content": content, "refusal": None}


def prompt_logprobs(rows: Sequence[Scored], top: int) -> list[dict[str, Any] | None]:
    def described(entries: dict[int, Logprob]) -> dict[str, Any]:
        return {
            str(token): {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token, entry in entries.items()
        }

    return [described(_own_and_likeliest(token, entries, top)) if entries else None for token, entries in rows]


class CompletionLogprobs:
    """Collects one choice's logprobs in the form of a completion, with each token's offset in characters."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0
        self._unsent: dict[str, list[Any]] = {column: [] for column in _COMPLETION_COLUMNS}

    def add(self, token: int, entries: dict[int, Logprob] | None, spelled: bytes | None) -> None:
        name = _name(token, spelled)
        top = _by_name(_own_and_likeliest(token, entries, self._top)) if entries else None
        self._unsent["tokens"].append(name)
        self._unsent["token_logprobs"].append(entries[token].logprob if entries else None)
        self._unsent["top_logprobs"].append(top)
        self._unsent["text_offset"].append(self._characters)
        self._characters += len(self._utf8.decode(name.encode() if spelled is None else spelled))

    def end_prompt(self, text: str) -> None:
        """Ends the echoed prompt. Tokens that the tokenizer put before the text, such as a BOS, take no room in it."""
        added = self._characters - len(text)
        self._characters = len(text)
        self._unsent["text_offset"] = [max(0, offset - added) for offset in self._unsent["text_offset"]]

    def take(self) -> dict[str, list[Any]]:
        """Returns the logprobs that have been added since the last call."""
        taken = self._unsent
        self._unsent = {column: [] for column in _COMPLETION_COLUMNS}
        return taken
