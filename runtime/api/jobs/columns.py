"""Which of an input's columns make the prompt and the id: the usual ones, or those that the user names."""

import json
import string
from collections.abc import Collection, Mapping
from typing import Any

from runtime.api.jobs.input.records import check_writable
from runtime.checks import shown
from runtime.model.sampling.params import PROMPT_KINDS

CONVERSATIONS = "conversations"  # ShareGPT's name for a row's messages
_PROMPT_COLUMNS = *PROMPT_KINDS, CONVERSATIONS, "body", "url"  # OpenAI's batch format has the last two.
_COLUMNS_SHOWN = 20

Span = tuple[int, int]  # the start and the end of part of a text


def _between_braces(name: str | None, spec: str | None, conversion: str | None) -> str | None:
    """The column name in a replacement field. Python's parser splits that at ! and :, which a name may have."""
    if name is None:
        return None
    return name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")


class Columns:
    def __init__(self, template: str | None = None, id_column: str | None = None) -> None:
        """In a `template`, all that stands between braces is a column's name, and `{{` and `}}` are braces."""
        self.template = template
        self.id_column = id_column
        try:
            parsed = list(string.Formatter().parse(template or ""))
        except ValueError as error:
            raise ValueError(f"--prompt-template is not valid: {error}; write {{{{ and }}}} for a brace") from None
        self._pieces = [(text, _between_braces(*field)) for text, *field in parsed]
        self.in_template = list(dict.fromkeys(name for _, name in self._pieces if name is not None))
        if template is not None and not self.in_template:
            raise ValueError("--prompt-template names no column; write one as in 'Summarise: {text}'")

    def are_among(self, found: Collection[str]) -> bool:
        """Whether an input with the columns `found` has those that a prompt and an id need."""
        return self._make_a_prompt(found) and (self.id_column is None or self.id_column in found)

    def _make_a_prompt(self, found: Collection[str]) -> bool:
        if self.template is None:
            return any(name in found for name in _PROMPT_COLUMNS)
        return all(name in found for name in self.in_template)

    def missing_from(self, found: Collection[str]) -> ValueError:
        """The error for an input whose columns `found` lack one that is needed."""
        listed = ", ".join(map(shown, list(found)[:_COLUMNS_SHOWN]))
        if len(found) > _COLUMNS_SHOWN:
            listed += ", ..."
        if self.id_column is not None and self.id_column not in found:
            wanted = shown(self.id_column)
            advice = "--id-column must name one of them"
        elif self.template is None:
            wanted = "prompt or messages"
            advice = "--prompt-template '{NAME}' makes prompts of other columns"
        else:
            wanted = " or ".join(shown(name) for name in self.in_template if name not in found)
            advice = "in --prompt-template, write {{ and }} for a brace"
        return ValueError(f"the input has no column {wanted}; it has {listed or 'none'}; {advice}")

    def prompt_of(self, row: Mapping[str, Any], null_as_text: str | None = None) -> tuple[str, list[Span]]:
        """The filled template, and where each cell lies in it. Text goes in as it is, and any other value as JSON."""
        prompt, spans = "", []
        for text, name in self._pieces:
            prompt += text
            if name is None:
                continue
            value = null_as_text if name in row and row[name] is None else row.get(name)
            if value is None:
                raise ValueError(f"the row has no value for {shown(name)}, which --prompt-template needs")
            check_writable(name, value)
            start = len(prompt)
            prompt += value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            spans.append((start, len(prompt)))
        return prompt, spans
