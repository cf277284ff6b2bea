"""What one input record asks for. Any record gives a row, with an error if need be."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from runtime.api.jobs.columns import CONVERSATIONS, Columns, messages_of
from runtime.api.jobs.reading import Record
from runtime.api.jobs.settings import is_foreign_setting, translate
from runtime.api.nesting import TOO_DEEP, nests_too_deeply
from runtime.api.openai.calls import Call, parse_call
from runtime.engine.params import PROMPT_FIELDS, PROMPT_KINDS, TOOL_FIELDS, SamplingParams, shown

SAMPLING_FIELDS = tuple(option.name for option in fields(SamplingParams))
_TEXT_SETTINGS = ("stop", "bad_words", "tool_choice", "guided_regex", "guided_grammar")
_REFUSED_BY_VERSION_1 = ("response_format", "structured_outputs", "tools")
_UNKNOWN_TO_VERSION_1 = ("detokenize", "logit_bias", "allowed_token_ids", "bad_words")


class Rules(NamedTuple):
    """A job that is resumed keeps those that it began with."""

    version_1: bool = False  # it knew fewer settings, and takes the others for metadata
    separate_reasoning: bool = True  # in OpenAI's format


@dataclass
class Row:
    line: int
    id: str | int | float
    unit: str = "line"  # as in `Record`
    error: str | None = None
    refusal: str | None = None  # why it cannot start. An earlier release may have finished it all the same
    digest: str = ""  # of its content, however it was spaced or ordered
    prompt: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    openai_format: bool = False
    call: Call | None = None

    @property
    def key(self) -> str:
        """7 and "7" are one id."""
        return str(self.id)

    def fail(self, cause: object) -> "Row":
        self.error = f"{self.unit} {self.line}: {cause}"
        return self


def _whole_numbers(value: Any) -> Any:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def parse_record(
    record: Record,
    chat: bool = False,
    template_kwargs: dict[str, Any] | None = None,
    rules: Rules = Rules(),  # noqa: B008 (immutable)
    columns: Columns = Columns(),  # noqa: B008 (immutable)
) -> Row:
    row = Row(record.line, record.number, record.unit)
    if record.problem:
        return row.fail(record.problem)
    try:
        _fill(row, _typed(record.fields, columns) if record.has_only_text else record.fields, rules, columns)
    except RecursionError:
        return row.fail(TOO_DEEP)
    except ValueError as error:
        return row.fail(error)
    if (
        chat
        and not row.openai_format
        and isinstance(text := row.prompt.get("prompt"), str)
        and text
        and "messages" not in row.prompt
    ):
        row.prompt["messages"] = [{"role": "user", "content": row.prompt.pop("prompt")}]
    if template_kwargs and isinstance(own := row.prompt.get("chat_template_kwargs", {}), dict):
        row.prompt["chat_template_kwargs"] = template_kwargs | own
    return row


def _cell_value(name: str, cell: str) -> Any:
    """A setting in a table's cell is JSON, unless text is what it takes. What is not JSON is refused as text later."""
    if not cell.strip():
        return None
    try:
        value = json.loads(cell.lower() if cell.strip().lower() in ("true", "false") else cell)
    except ValueError:
        return cell
    return cell if name in _TEXT_SETTINGS and not isinstance(value, list | dict) else value


def _typed(cells: dict[str, str], columns: Columns) -> dict[str, Any]:
    """An id and a prompt stay text, as does all that is not a setting."""

    def is_structured(name: str) -> bool:
        is_setting = name != "prompt" and _is_setting(name, version_1=False) and not columns.is_data(name)
        return is_setting or (name == CONVERSATIONS and columns.template is None)

    values = {name: _cell_value(name, cell) if is_structured(name) else cell for name, cell in cells.items()}
    has_other_prompt = columns.template is None and any(values.get(name) for name in (*PROMPT_KINDS, CONVERSATIONS))
    unset = ("id", "prompt") if has_other_prompt else ("id",)
    return {name: value for name, value in values.items() if value != "" or name not in unset}


def _prompt_settings(data: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """What stands for a prompt in a row that has none of the usual kinds."""
    if columns.template is not None:
        return {"prompt": columns.prompt_of(data)}
    prompt = data.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and data.get("messages") is None:
        return {"prompt": None, "messages": prompt}
    if data.get(CONVERSATIONS) is not None and all(data.get(name) is None for name in PROMPT_KINDS):
        return {"messages": messages_of(data[CONVERSATIONS])}
    return {}


def _fill(row: Row, data: dict[str, Any], rules: Rules, columns: Columns) -> None:
    version_1 = rules.version_1 and not any(map(data.get, _REFUSED_BY_VERSION_1))  # it cannot have run any other row
    row.openai_format = "custom_id" in data and ("body" in data or "url" in data) and columns.template is None
    settings = {key: value for key, value in data.items() if _is_setting(key, version_1) and not columns.is_data(key)}
    if nests_too_deeply(data):
        row.refusal = TOO_DEEP
    elif not row.openai_format:
        row.metadata = {key: value for key, value in data.items() if key not in settings and key != "id"}
    name = "custom_id" if row.openai_format else "id"
    if (given := _whole_numbers(data.get(name))) is not None:
        if type(given) not in (str, int, float) or given != given or given in (float("inf"), float("-inf")):
            raise ValueError(f"{name} must be a string or a number, not {shown(given)}")
        row.id = given.encode(errors="replace").decode() if isinstance(given, str) else given
    try:
        content = json.dumps(data, sort_keys=True, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError(f"the {row.unit} is not valid UTF-8") from None
    except ValueError:
        bad = next(key for key, value in data.items() if not is_writable({key: value}))
        raise ValueError(f"{shown(bad)} holds NaN, an infinity or bad UTF-8") from None
    row.digest = hashlib.blake2b(content, digest_size=8).hexdigest()
    settings |= {} if row.openai_format else _prompt_settings(data, columns)
    settings = {key: _whole_numbers(value) for key, value in settings.items() if value is not None}
    if row.openai_format:
        if (misplaced := _misplaced(settings)) and not version_1:
            raise ValueError(f"{shown(min(misplaced))} belongs in the body")
        if (data.get("method") or "POST") != "POST":
            raise ValueError(f"method must be POST, not {shown(data['method'])}")
        row.call = call = parse_call(data.get("url"), data.get("body"), rules.separate_reasoning)
        if call.stream or len(call.prompts) != 1:
            raise ValueError("a batch row takes one prompt, and cannot stream")
        row.prompt, row.sampling = call.prompts[0], call.sampling
    else:
        _take_settings(row, settings)


def _misplaced(settings: dict[str, Any]) -> list[str]:
    """Beside the body of a row in OpenAI's format. A copy of its prompt may stand there."""
    return [name for name in settings if name not in PROMPT_FIELDS or name in (*TOOL_FIELDS, "separate_reasoning")]


def _is_setting(name: str, version_1: bool) -> bool:
    if version_1:
        known = *SAMPLING_FIELDS, *PROMPT_KINDS, "chat_template_kwargs", *_REFUSED_BY_VERSION_1
        return name in known and name not in _UNKNOWN_TO_VERSION_1
    return name in SAMPLING_FIELDS or name in PROMPT_FIELDS or is_foreign_setting(name)


def _take_settings(row: Row, settings: dict[str, Any]) -> None:
    row.prompt = {name: value for name, value in settings.items() if name in PROMPT_FIELDS}
    row.sampling = {name: value for name, value in settings.items() if name in SAMPLING_FIELDS}
    for name in filter(is_foreign_setting, settings):
        for own, value in translate(name, settings[name]).items():
            if row.sampling.setdefault(own, value) != value:
                raise ValueError(f"{own} and {name} disagree; give only one")


def is_writable(value: Any) -> bool:
    """Whether it can be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return False
    return True
