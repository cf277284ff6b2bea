"""Conversations to token ids, through the checkpoint's template. What users wrote never becomes a special token.

The conversation is rendered a second time, with a mask on each of the users' characters that could begin a special
token. The special tokens that are left in that text are the template's own.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from functools import cache, cached_property, partial
from typing import Any

from runtime.api.request import PromptTokens
from runtime.api.text.json_values import check_nesting
from runtime.api.text.literal import LiteralEncoder, any_of
from runtime.api.text.messages import LITERAL, Message, checked_messages, text_message, text_of
from runtime.api.text.reply_form import ReplyConventions, ReplyForm
from runtime.api.text.template_workarounds import Conversation, TemplateWorkarounds
from runtime.api.text.tokenizer import Tokenizer
from runtime.api.text.tools.as_text import with_calls_as_text, with_results_as_text, with_tools_as_text
from runtime.api.text.tools.syntaxes import HERMES, Syntax, asked_for_hermes
from runtime.api.text.tools.toolset import Toolset, toolset_of
from runtime.checks import check_flag, shown
from runtime.errors import first_line

# These keywords steer transformers itself, so chat_template_kwargs may not set them.
_NOT_TEMPLATE_VARIABLES = {"chat_template", "conversation", "messages", "tools", "documents", "tokenize"}
_FIRST_MASK = 0xD800  # Masks are lone surrogates, which no accepted text holds.


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, finds_preambles: bool = False, source: str | None = None) -> None:
        """`source` replaces the tokenizer's own template. With `finds_preambles`, `apply` also counts the preamble."""
        self._finds_preambles = finds_preambles
        self._other_source = source
        self._tokenizer = tokenizer
        self._literal = LiteralEncoder(tokenizer)
        self.source = str(source or tokenizer.hf.chat_template or "")
        # The template's string literals include the roles that it knows, and the tags that it looks for in a message.
        self._quoted = {match[2] for match in re.finditer(r"""(?=(['"])([^'"\n]+)\1)""", self.source)}
        openers = sorted({special[0] for special in tokenizer.special_tokens.values()})
        self._maskable = _maskable_patterns(openers, self._literal.special, self._quoted)
        self._masks = {opener: chr(_FIRST_MASK + rank) for rank, opener in enumerate(openers)}
        self._unmasking = str.maketrans({mask: opener for opener, mask in self._masks.items()})
        self._conventions = ReplyConventions(tokenizer, self.source)
        own_syntax = self._conventions.syntax or Syntax(formats=())
        added_tokens = tokenizer.hf.get_added_vocab()
        self._lead = own_syntax.lead
        self.end_tokens = [added_tokens[each] for each in own_syntax.end_tokens if each in added_tokens]
        self._workarounds = cache(lambda has_tools: TemplateWorkarounds(self._through_template, has_tools))

    def apply(self, prompt: Mapping[str, Any], constrained: bool = False) -> PromptTokens:
        """Renders and encodes a conversation. `constrained` is whether the request has structured outputs."""
        messages = checked_messages(prompt["messages"], self._quoted)
        if not self.source:
            raise ValueError("this model has no chat template; give it a plain prompt")
        toolset = toolset_of(prompt)
        variables = _variables(prompt, messages[-1]["role"])
        syntax = self._own_syntax(toolset, constrained)
        conversation = Conversation(messages, toolset.definitions if toolset else None, variables)
        text = self._render(conversation, syntax)
        tokens = self._encode(conversation, syntax, text)

        continuing = variables["continue_final_message"]
        form = ReplyForm(
            toolset=toolset,
            syntax=syntax or asked_for_hermes(self._conventions.syntax),
            whole_text=not _separates_reasoning(prompt, toolset, constrained or self._conventions.divides_by_default),
            constrained=constrained,
            added_tokens=self._conventions.added_tokens,
            lead="" if continuing else self._lead,
        )
        if self._conventions.error and not form.whole_text:
            raise ValueError(self._conventions.error)
        if self._conventions.markers:
            begun_reply = text_of(messages[-1]["content"]) if continuing else None
            reasoning = self._conventions.reasoning_after(text, begun_reply)
            form = form._replace(reasoning=reasoning, markers=self._conventions.markers)
        if form.channels and form.may_call and syntax is None:
            raise ValueError("this model calls tools only if its chat template shows them, and this one does not")
        has_preamble = self._finds_preambles and (toolset or messages[0]["role"] != "user")
        return PromptTokens(text, tokens, not continuing, form, self._preamble(text, messages) if has_preamble else 0)

    def reads(self, variable: str) -> bool:
        """Whether the template has this variable."""
        return self._switches_thinking if variable == "thinking" else variable in self.source

    @cached_property
    def _switches_thinking(self) -> bool:
        """Whether the variable `thinking` changes a prompt. The source cannot tell, as messages have such a field."""
        question = [text_message("user", "Hello")]
        settings = [{"thinking": is_on, "add_generation_prompt": True} for is_on in (True, False)]
        on, off = (self._render(Conversation(question, None, variables), None) for variables in settings)
        return on != off

    def _preamble(self, text: str, messages: list[Message]) -> int:
        """How many tokens come before the user's first words, less the last one, which may merge with those words."""
        words = next((text_of(message["content"]).strip() for message in messages if message["role"] == "user"), "")
        before_words = text[: max(0, text.find(words))]
        return max(0, len(self._tokenizer.encode(before_words, add_special_tokens=False)) - 1)

    def _own_syntax(self, toolset: Toolset | None, constrained: bool) -> Syntax | None:
        """The model's own syntax, or None if the template shows no tools or that syntax cannot be constrained."""
        syntax = self._conventions.syntax
        if syntax is None or toolset is None:
            return syntax
        if not self._workarounds(True).shows_tools:
            return None
        return syntax.constrainable(toolset.offered) if constrained or toolset.constrains_calls else syntax

    def _render(self, conversation: Conversation, syntax: Syntax | None) -> str:
        """The prompt's text. Tools, calls and results that the template would leave out are written into messages."""
        messages, tools, variables = conversation
        workarounds = self._workarounds(bool(tools and syntax))
        if syntax is None and tools:
            messages = with_tools_as_text(with_results_as_text(with_calls_as_text(messages, HERMES)), tools)
            tools = None
        elif not workarounds.shows_calls and any("tool_calls" in message for message in messages):
            messages = with_calls_as_text(messages, syntax or HERMES)
            if syntax is None:
                messages = with_results_as_text(messages)
        return self._through_template(workarounds.apply(Conversation(messages, tools, variables)))

    def _through_template(self, conversation: Conversation) -> str:
        messages, tools, variables = conversation
        apply = self._tokenizer.hf.apply_chat_template
        try:
            return apply(messages, tools, chat_template=self._other_source, tokenize=False, **variables)
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the chat template refused the messages: {first_line(error)}") from error

    def _encode(self, conversation: Conversation, syntax: Syntax | None, text: str) -> list[int]:
        """The tokens of the conversation's `text`, in which only the template's own special tokens are special."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        masked = self._render_masked(conversation, syntax, text)
        starts = {match.start() for match in self._literal.special.finditer(masked)}
        if len(self._literal.specials_among(tokens)) > len(starts):
            return self._literal.encode(masked.translate(self._unmasking), starts)
        return tokens

    def _render_masked(self, conversation: Conversation, syntax: Syntax | None, text: str) -> str:
        """The prompt's text under the widest masking that does not change how the template renders it."""
        for pattern in self._maskable:
            hidden = _with_masks(conversation, partial(pattern.sub, self._mask))
            masked = text if hidden == conversation else self._render(hidden, syntax)
            for mask in self._masks.values():
                if (escaped := ascii(mask)[1:-1]) not in text:  # A template that prints a dict escapes its masks.
                    masked = masked.replace(escaped, mask)
            if masked.translate(self._unmasking) == text:
                break
        return masked

    def _mask(self, match: re.Match[str]) -> str:
        return self._masks[match[0][0]] + match[0][1:]


def _maskable_patterns(openers: list[str], special: re.Pattern[str], quoted: set[str]) -> list[re.Pattern[str]]:
    """Patterns for what to mask, each narrower than the last. An opener is a special token's first character.

    A template may look in a message for the tags that it has `quoted`, and must still find them.
    """
    opener = any_of(openers)
    tags = any_of([text for text in quoted if text[0] in openers])
    opener_of_no_tag = re.compile(f"{special.pattern}|(?!{tags.pattern})(?:{opener.pattern})")
    return [opener, opener_of_no_tag, special]


def _with_masks(conversation: Conversation, mask: Callable[[str], str]) -> Conversation:
    """Masks all that reaches the template, except the assistant's own text, which may hold the model's markers."""

    def within(value: Any) -> Any:
        if is_dataclass(value) or hasattr(value, "model_dump"):  # transformers shows such objects' fields.
            value = value.model_dump() if hasattr(value, "model_dump") else asdict(value)
        if isinstance(value, Mapping):
            return {within(key): within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [within(item) for item in value]
        return mask(value) if isinstance(value, str) else value

    def in_message(message: Message) -> Message:
        is_own = message["role"] == "assistant" and not message.get(LITERAL)
        content = [part if is_own and part["type"] == "text" else within(part) for part in message["content"]]
        return within(message | {"content": None}) | {"role": message["role"], "content": content}

    messages = list(map(in_message, conversation.messages))
    variables = {name: within(value) for name, value in conversation.variables.items()}
    return Conversation(messages, within(conversation.tools), variables)


def _separates_reasoning(prompt: Mapping[str, Any], toolset: Toolset | None, by_default: bool) -> bool:
    may_call = bool(toolset and toolset.functions)
    if prompt.get("separate_reasoning") is None:
        return by_default or may_call
    if not check_flag("separate_reasoning", prompt["separate_reasoning"]) and may_call:
        raise ValueError("a reply that may call tools is always divided, so separate_reasoning cannot be false")
    return prompt["separate_reasoning"]


def _variables(prompt: Mapping[str, Any], last_role: str) -> dict[str, Any]:
    """The template's variables: `chat_template_kwargs`, and the two flags that say how the prompt ends."""
    given = {} if prompt.get("chat_template_kwargs") is None else prompt["chat_template_kwargs"]
    if not isinstance(given, dict):
        raise ValueError(f"chat_template_kwargs must be an object, not {shown(given)}")
    check_nesting(given)
    if reserved := given.keys() & _NOT_TEMPLATE_VARIABLES:
        raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")

    def flag(name: str, default: bool) -> bool:
        return check_flag(name, given.get(name, default) if prompt.get(name) is None else prompt[name])

    continuing = flag("continue_final_message", False)
    adding = flag("add_generation_prompt", not continuing)
    if continuing and (adding or last_role != "assistant"):
        raise ValueError("continue_final_message needs a last message from the assistant, and no add_generation_prompt")
    return given | {"continue_final_message": continuing, "add_generation_prompt": adding}
