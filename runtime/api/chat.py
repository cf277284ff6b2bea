"""Conversations to token ids, through the checkpoint's template. What users wrote never becomes a special token.

The conversation is rendered a second time with a mask on each character of theirs that could begin one. The special
tokens that are left in that text are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from runtime.api.dialect import Dialect, ReplyForm
from runtime.api.nesting import TOO_DEEP, nests_too_deeply
from runtime.api.request import PromptTokens
from runtime.api.tokenizer import Tokenizer, check_unicode, encode_with
from runtime.api.tools.as_text import with_calls_as_text, with_results_as_text, with_tools_as_text
from runtime.api.tools.syntaxes import HERMES, HERMES_FRAME, Syntax
from runtime.api.tools.toolbox import Json, Toolbox, past_calls, toolbox_of
from runtime.engine.params import check_flag, shown
from runtime.errors import first_line

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
# These steer transformers itself, where the others are variables of the template.
_NOT_TEMPLATE_VARIABLES = {"chat_template", "conversation", "messages", "tools", "documents", "tokenize"}
_FIRST_MASK = 0xD800  # masks are lone surrogates, which no accepted text holds
_PROBE = "probe0123"  # a name that no template has, and an id that Mistral's accept


class _Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Json] | None
    variables: dict[str, Any]
    syntax: Syntax | None  # of its calls. None if the template cannot be left to say how tools are called


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """The longest matches first, as in a tokenizer. With no texts it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, finds_preambles: bool = False, source: str | None = None) -> None:
        """By default it is the tokenizer's own."""
        self._finds_preambles, self._other_source = finds_preambles, source
        self._tokenizer = tokenizer
        specials = list(tokenizer.special_tokens.values())
        self.source = str(source or tokenizer.hf.chat_template or "")
        openers = sorted({special[0] for special in specials})
        self._special = _any_of(specials)
        self._opener = _any_of(openers)
        self._quoted = {match[2] for match in re.finditer(r"""(?=(['"])([^'"\n]+)\1)""", self.source)}
        tags = _any_of([text for text in self._quoted if text[0] in openers])
        self._opener_of_no_tag = re.compile(f"{self._special.pattern}|(?!{tags.pattern})(?:{self._opener.pattern})")
        self._masks = {opener: chr(_FIRST_MASK + rank) for rank, opener in enumerate(openers)}
        self._unmasking = str.maketrans({mask: opener for opener, mask in self._masks.items()})
        self._dialect = Dialect(tokenizer, self.source)
        self._marker = secrets.token_hex(16)
        self._control_tokens = set(tokenizer.special_tokens)
        model = tokenizer.backend.model
        if getattr(model, "unk_token", None) and not getattr(model, "byte_fallback", False):
            self._control_tokens.discard(tokenizer.hf.unk_token_id)  # it also stands for rare characters

    def apply(self, prompt: Mapping[str, Any], constrained: bool = False) -> PromptTokens:
        """`constrained` is whether the answer must have a given form."""
        messages = self._messages(prompt["messages"])
        toolbox = toolbox_of(prompt)
        variables = _variables(prompt, messages[-1]["role"])
        syntax = self._own_syntax(toolbox, constrained)
        conversation = _Conversation(messages, toolbox.definitions if toolbox else None, variables, syntax)
        text = self._render(conversation)
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        masked = self._render_masked(conversation, text)
        if len(self._specials_among(tokens)) > len(self._special.findall(masked)):
            tokens = self._encode_literally(masked)

        continuing = variables["continue_final_message"]
        whole_text = not _separates_reasoning(prompt, toolbox, constrained)
        form = ReplyForm(toolbox=toolbox, syntax=syntax or HERMES, whole_text=whole_text)
        reasoning = self._dialect.reasoning_after(text, messages[-1]["content"] if continuing else None)
        if self._dialect.markers:
            form = form._replace(reasoning=reasoning, markers=self._dialect.markers)
        has_preamble = self._finds_preambles and (toolbox or messages[0]["role"] != "user")
        return PromptTokens(text, tokens, not continuing, form, self._preamble(text, messages) if has_preamble else 0)

    def _preamble(self, text: str, messages: list[Message]) -> int:
        """The tokens before the user's first words, but for the last, which may merge with them."""
        words = next((message["content"].strip() for message in messages if message["role"] == "user"), "")
        return max(0, len(self._tokenizer.encode(text[: max(0, text.find(words))], add_special_tokens=False)) - 1)

    def _own_syntax(self, toolbox: Toolbox | None, constrained: bool) -> Syntax | None:
        """A grammar can hold only calls whose arguments are JSON."""
        syntax = self._dialect.syntax
        if syntax is None or toolbox is None:
            return syntax
        can_be_held = syntax.frame is not None or not (constrained or toolbox.holds_calls)
        return syntax if can_be_held and self._shows_tools else None

    def _shows(self, messages: list[Message], tools: list[Json] | None) -> bool:
        try:
            return _PROBE in self._through_template(messages, tools, {})
        except ValueError:
            return False

    @cached_property
    def _shows_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._shows([{"role": "user", "content": "?"}], [{"type": "function", "function": function}])

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"id": _PROBE.upper(), "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        return self._shows(
            [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}], None
        )

    def _messages(self, messages: Any) -> list[Message]:
        if not isinstance(messages, list) or not messages:
            raise ValueError(f"messages must be a list of one or more messages, not {shown(messages)}")
        if nests_too_deeply(messages):
            raise ValueError(TOO_DEEP)
        plain = [_plain_message(message, index) for index, message in enumerate(messages)]
        if not self.source:
            raise ValueError("this model has no chat template; give it a plain prompt")
        for index, message in enumerate(plain):
            role = message["role"]
            if role == "developer" and role not in self._quoted:
                message["role"] = "system"
            elif role not in _ROLES and role not in self._quoted:  # as Llama 3's template does ipython
                raise ValueError(f"messages[{index}] has the role {shown(role)}; it must be one of {', '.join(_ROLES)}")
        return plain

    def _render(self, conversation: _Conversation) -> str:
        """What the template would leave out of tools and calls is written into the messages."""
        messages, tools, variables, syntax = conversation
        has_calls = any("tool_calls" in message for message in messages)
        if syntax is None and (tools or (has_calls and not self._shows_calls)):
            messages = with_results_as_text(with_calls_as_text(messages, HERMES_FRAME))
            messages = with_tools_as_text(messages, tools) if tools else messages
            tools = None
        elif syntax and has_calls and not self._shows_calls:
            messages = with_calls_as_text(messages, syntax.frame or HERMES_FRAME)
        return self._through_template(messages, tools, variables)

    def _through_template(self, messages: list[Message], tools: list[Json] | None, variables: dict[str, Any]) -> str:
        try:
            apply = self._tokenizer.hf.apply_chat_template
            return apply(messages, tools, chat_template=self._other_source, tokenize=False, **variables)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refused the messages: {first_line(error)}") from error

    def _render_masked(self, conversation: _Conversation, text: str) -> str:
        # A template that looks for tags in a message must still find them, so then those that it names are spared.
        for pattern in (self._opener, self._opener_of_no_tag, self._special):
            hidden = _with_masks(conversation, partial(pattern.sub, self._mask))
            masked = text if hidden == conversation else self._render(hidden)
            if masked.translate(self._unmasking) == text:
                break
        return masked

    def _mask(self, match: re.Match[str]) -> str:
        return self._masks[match[0][0]] + match[0][1:]

    def _specials_among(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._control_tokens]

    @cached_property
    def _literal(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows special tokens only after the marker, and the real id of each that it gives."""
        from tokenizers import AddedToken
        from tokenizers import Tokenizer as Backend

        backend: Any = Backend.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        added = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        marked = {
            index: AddedToken(
                self._marker + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for index, token in added.items()
        }
        backend.add_tokens(list(marked.values()))
        return backend, {backend.token_to_id(token.content): index for index, token in marked.items()}

    def _encode_literally(self, masked: str) -> list[int]:
        backend, real_ids = self._literal
        marked = self._special.sub(lambda match: self._marker + match[0], masked)
        tokens = encode_with(backend, marked.translate(self._unmasking))
        if merged := self._specials_among(tokens):
            special = self._tokenizer.special_tokens[merged[0]]
            raise ValueError(f"a message holds {special!r}, which this tokenizer cannot spell as plain text")
        return [real_ids.get(token, token) for token in tokens]


def _with_masks(conversation: _Conversation, mask: Callable[[str], str]) -> _Conversation:
    """Over the tools, the arguments of calls, and every message but the assistant's own words."""

    def within(value: Any) -> Any:
        if isinstance(value, dict):
            return {within(key): within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [within(item) for item in value]
        return mask(value) if isinstance(value, str) else value

    def is_masked(message: Message, name: str) -> bool:
        return name == "tool_calls" if message["role"] == "assistant" else name != "role"

    messages = [
        {name: within(value) if is_masked(message, name) else value for name, value in message.items()}
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages, tools=within(conversation.tools))


def _separates_reasoning(prompt: Mapping[str, Any], toolbox: Toolbox | None, constrained: bool) -> bool:
    if prompt.get("separate_reasoning") is None:
        return constrained or toolbox is not None
    if not check_flag("separate_reasoning", prompt["separate_reasoning"]) and toolbox:
        raise ValueError("a reply that may call tools is always divided, so separate_reasoning cannot be false")
    return prompt["separate_reasoning"]


def _variables(prompt: Mapping[str, Any], last_role: str) -> dict[str, Any]:
    given = {} if prompt.get("chat_template_kwargs") is None else prompt["chat_template_kwargs"]
    if not isinstance(given, dict):
        raise ValueError(f"chat_template_kwargs must be an object, not {shown(given)}")
    for name in given.keys() & _NOT_TEMPLATE_VARIABLES:
        raise ValueError(f"chat_template_kwargs cannot set {name}")

    def flag(name: str, default: bool) -> bool:
        return check_flag(name, given.get(name, default) if prompt.get(name) is None else prompt[name])

    continuing = flag("continue_final_message", False)
    adding = flag("add_generation_prompt", not continuing)
    if continuing and (adding or last_role != "assistant"):
        raise ValueError("continue_final_message needs a last message from the assistant, and no add_generation_prompt")
    return given | {"continue_final_message": continuing, "add_generation_prompt": adding}


def _plain_message(message: Any, index: int) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"messages[{index}] must be an object with a role and content, not {shown(message)}")
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    content = message.get("content")
    if calls := past_calls(message.get("tool_calls"), f"messages[{index}].tool_calls"):
        plain["tool_calls"] = calls
    if message.get("reasoning") and not message.get("reasoning_content"):
        plain["reasoning_content"] = message["reasoning"]  # as templates call it
    if content is None and message["role"] in ("assistant", "tool"):
        content = ""
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError(f"messages[{index}] has a content part that is not text: {shown(part)}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of messages[{index}] must be text, not {shown(content)}")
    check_unicode(content)
    return plain | {"content": content}
