"""Which of an input's columns make the prompt: the usual ones, or those that a template names."""

import json
import string
from collections.abc import Collection, Mapping
from typing import Any

from runtime.engine.params import PROMPT_KINDS, shown

CONVERSATIONS = "conversations"  # ShareGPT's
_ANY_OF = *PROMPT_KINDS, CONVERSATIONS, "body", "url"  # the last two in OpenAI's batch format
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
_COLUMNS_SHOWN = 20


def _between_braces(name: str | None, spec: str | None, conversion: str | None) -> str | None:
    """Python's parser cuts it at ! and :, which a column's name may have."""
    if name is None:
        return None
    return name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")


class Columns:
    def __init__(self, template: str | None = None) -> None:
        """In a `template`, all that stands between braces is a column's name, and `{{` and `}}` are braces."""
        self.template = template
        try:
            parsed = list(string.Formatter().parse(template or ""))
        except ValueError as error:
            raise ValueError(f"--prompt-template is not valid: {error}; write {{{{ and }}}} for a brace") from None
        self._pieces = [(text, _between_braces(*field)) for text, *field in parsed]
        self.in_template = list(dict.fromkeys(name for _, name in self._pieces if name is not None))
        if template is not None and not self.in_template:
            raise ValueError("--prompt-template names no column; write one as in 'Summarise: {text}'")

    def are_among(self, found: Collection[str]) -> bool:
        if self.template is None:
            return any(name in found for name in _ANY_OF)
        return all(name in found for name in self.in_template)

    def missing_from(self, found: Collection[str]) -> ValueError:
        listed = ", ".join(map(shown, list(found)[:_COLUMNS_SHOWN])) + ", ..." * (len(found) > _COLUMNS_SHOWN)
        if self.template is None:
            wanted = "prompt or messages"
            advice = "--prompt-template '{NAME}' makes prompts of other columns"
        else:
            wanted = " or ".join(shown(name) for name in self.in_template if name not in found)
            advice = "in --prompt-template, write {{ and }} for a brace"
        return ValueError(f"the input has no column {wanted}; it has {listed or 'none'}; {advice}")

    def is_data(self, name: str) -> bool:
        """Whether the template has made a column mere data, whatever its name."""
        return self.template is not None and (name in self.in_template or name in PROMPT_KINDS)

    def prompt_of(self, row: Mapping[str, Any]) -> str:
        """A cell's text goes in as it is, a null as nothing, and any other value as JSON."""

        def text_of(name: str) -> str:
            if name not in row:
                raise ValueError(f"the row has no {shown(name)}, which --prompt-template needs")
            value = "" if row[name] is None else row[name]
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return "".join(text + ("" if name is None else text_of(name)) for text, name in self._pieces)


def messages_of(conversation: Any) -> list[Any]:
    """From ShareGPT's turns. Its last answer is left out, since that is what the model is asked for."""
    if not (isinstance(conversation, list) and all(isinstance(turn, dict) for turn in conversation)):
        raise ValueError(f"{CONVERSATIONS} must be a list of turns with from and value, not {shown(conversation)}")
    messages = [
        {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
        if "from" in turn
        else turn
        for turn in conversation
    ]
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    return messages
