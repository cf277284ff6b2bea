"""Turns an input record into a row: its id, prompt, sampling fields and metadata, or else its error."""

import base64
import hashlib
import json
import math
from dataclasses import dataclass, field
from typing import Any

from runtime.api.jobs import conversations
from runtime.api.jobs.columns import CONVERSATIONS, Columns, Span
from runtime.api.jobs.input.records import Record, check_writable, is_writable
from runtime.api.jobs.settings import (
    OWN_SETTINGS,
    SAMPLING_FIELDS,
    SYSTEM_FIELDS,
    TEMPLATE_VARIABLES,
    Rules,
    rules_for,
    translate,
)
from runtime.api.server.apis import CHAT, OPENAI_APIS, Api
from runtime.api.server.openai.calls import Call, parse_chat
from runtime.api.text.json_values import TOO_DEEP, Json, nests_too_deeply
from runtime.api.text.media import MEDIA_FIELDS, refuse_media
from runtime.checks import shown
from runtime.model.sampling.params import PROMPT_FIELDS, PROMPT_KINDS, SCHEDULING_FIELDS, TOOL_FIELDS
from runtime.sequences.sequence import LEAST_PRIORITY

# A setting in a table's cell is read as JSON, except for these.
_ALWAYS_TEXT = ("prompt", "cache_salt", *SYSTEM_FIELDS, "regex", "grammar", "ebnf")
_TEXT_UNLESS_A_LIST = ("stop", "bad_words", "tool_choice", "guided_regex", "guided_grammar")
_NO_TEMPLATE = Columns()
_USUAL_RULES = rules_for(_NO_TEMPLATE)


@dataclass
class Row:
    line: int
    id: str | int | float
    unit: str = "line"  # What `line` counts: "line" or "row".
    cause: str | None = None  # Why the row has failed.
    error_code: str = "invalid_request"  # The code of that failure in OpenAI's batch format.
    start_error: str | None = None  # Why the row cannot start. That is no failure if the output has all its samples.
    digest: str = ""  # A hash of the record's content, which does not depend on spacing or the order of keys.
    size: int = 0  # The bytes of that content.
    prompt: Json = field(default_factory=dict)
    cell_spans: list[Span] = field(default_factory=list)  # The parts of a prompt's text that spell no special token.
    sampling: Json = field(default_factory=dict)
    metadata: Json = field(default_factory=dict)
    openai_format: bool = False
    api: Api = CHAT  # The API of `call`.
    call: Call | None = None

    @property
    def key(self) -> str:
        """The id as text, since 7 and "7" are one id."""
        return str(self.id)

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    @property
    def error(self) -> str | None:
        return None if self.cause is None else f"{self.place}: {self.cause}"

    def fail(self, cause: object) -> "Row":
        self.cause = str(cause)
        self.error_code = getattr(cause, "code", self.error_code)
        return self


def parse_record(
    record: Record,
    chat: bool = False,
    template_kwargs: Json | None = None,
    rules: Rules = _USUAL_RULES,
    columns: Columns = _NO_TEMPLATE,
) -> Row:
    row = Row(record.line, record.number, record.unit)
    if record.problem:
        return row.fail(record.problem)
    try:
        data = _typed(record.fields, rules, columns) if record.has_only_text else record.fields
        row.openai_format = "custom_id" in data and ("body" in data or "url" in data) and columns.template is None
        settings = _without_media(_split_fields(row, data, rules, columns))
        if row.openai_format:
            _read_call(row, data, settings, rules)
        else:
            settings |= _prompt_settings(row, record.fields if columns.template else data, rules, columns)
            _read_settings(row, settings, chat)
            _read_priority(row, rules, record.has_only_text)
    except RecursionError:
        return row.fail(TOO_DEEP)
    except ValueError as error:
        return row.fail(error)
    _add_template_variables(row, template_kwargs)
    return row


def _cell_value(name: str, cell: str) -> Any:
    """The value of a setting in a table's cell. A cell that is not JSON stays text, which a later check may refuse."""
    if not cell.strip():
        return None
    try:
        value = json.loads(cell.lower() if cell.strip().lower() in ("true", "false") else cell)
    except ValueError:
        return cell
    return cell if name in _TEXT_UNLESS_A_LIST and not isinstance(value, list | dict) else value


def _typed(cells: dict[str, str], rules: Rules, columns: Columns) -> Json:
    """The fields that a table's cells stand for. An id and a prompt stay text, as does all that is not a setting."""
    values: Json = dict(cells)
    for name, cell in cells.items():
        if rules.is_setting(name) and name in _ALWAYS_TEXT:
            values[name] = cell if cell or name == "prompt" else None
        elif rules.is_setting(name) or (name == CONVERSATIONS and columns.template is None):
            value = _cell_value(name, cell)
            values[name] = cell if _is_data_called_tools(name, value, columns) else value
    has_other_prompt = columns.template is None and any(values.get(name) for name in (*PROMPT_KINDS, CONVERSATIONS))
    id_name = columns.id_column or "id"
    absent_if_empty = (id_name, "prompt") if has_other_prompt else (id_name,)
    return {name: value for name, value in values.items() if value != "" or name not in absent_if_empty}


def _is_data_called_tools(name: str, value: Any, columns: Columns) -> bool:
    """Whether a `tools` column beside a template holds data, such as "hammer", and not definitions of functions."""
    is_tools_beside_template = name == "tools" and columns.template is not None
    return is_tools_beside_template and bool(value) and not conversations.is_list_of_objects(value)


def _whole_numbers(value: Any) -> Any:
    """The value with 16.0 as 16, since data frames write floats in a column of integers that has gaps."""
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_json(value: Any) -> Any:
    """The value as JSON can hold it: NaN and infinities become null, and bytes become base64."""
    return json.loads(json.dumps(value, default=_as_text), parse_constant=lambda name: None)


def _split_fields(row: Row, data: Json, rules: Rules, columns: Columns) -> Json:
    """Gives the row its id, metadata and digest, and returns the fields that are settings."""
    settings = {
        name: value
        for name, value in data.items()
        if rules.is_setting(name) and not _is_data_called_tools(name, value, columns)
    }
    id_name = "custom_id" if row.openai_format else columns.id_column or "id"
    if nests_too_deeply(data):
        row.start_error = TOO_DEEP
    elif not row.openai_format:
        metadata = {name: value for name, value in data.items() if name not in settings and name != id_name}
        row.metadata = metadata if is_writable(metadata) else _as_json(metadata)
    # Under --id-column a row cannot fall back on its number, which might be another row's id.
    if id_name == columns.id_column and data.get(id_name) in (None, ""):
        raise ValueError(f"the row has no value for {shown(id_name)}, which --id-column names")
    if (given := _whole_numbers(data.get(id_name))) is not None:
        if type(given) not in (str, int, float) or (isinstance(given, float) and not math.isfinite(given)):
            raise ValueError(f"{id_name} must be a string or a number, not {shown(given)}")
        row.id = given.encode(errors="replace").decode() if isinstance(given, str) else given
    try:
        content = json.dumps(data, sort_keys=True, ensure_ascii=False, default=_as_text).encode()
    except UnicodeEncodeError:
        raise ValueError(f"the {row.unit} is not valid UTF-8") from None
    row.digest = hashlib.blake2b(content, digest_size=8).hexdigest()
    row.size = len(content)
    return settings


def _without_media(settings: Json) -> Json:
    """The settings less any empty fields for media. One that is not empty is an error."""
    advice = "; if it is data, nest it in another field, or in a job name it in --metadata-columns"
    refuse_media(settings, "the row", advice=advice)
    return {name: value for name, value in settings.items() if name not in MEDIA_FIELDS}


def _checked_values(settings: Json) -> Json:
    """The settings that are not null, with whole numbers as integers. One that JSON cannot hold is an error."""
    for name, value in settings.items():
        check_writable(name, value)
    return {name: _whole_numbers(value) for name, value in settings.items() if value is not None}


def _read_call(row: Row, data: Json, settings: Json, rules: Rules) -> None:
    """Reads a row in OpenAI's batch format. A copy of its prompt may stand beside its body, but no setting may."""
    may_be_copied = set(PROMPT_FIELDS) - {*TOOL_FIELDS, *SCHEDULING_FIELDS, "separate_reasoning", "cache_salt"}
    misplaced = _checked_values(settings).keys() - may_be_copied
    if misplaced and not rules.ignores_settings_beside_body:
        raise ValueError(f"{shown(min(misplaced))} belongs in the body")
    if (data.get("method") or "POST") != "POST":
        raise ValueError(f"method must be POST, not {shown(data['method'])}")
    body = _checked_values({"body": data.get("body")}).get("body")
    row.api = _api_at(data.get("url"))
    row.call = call = parse_chat(body, rules.separate_reasoning) if row.api is CHAT else row.api.parse(body)
    if call.stream or len(call.prompts) != 1:
        raise ValueError("a batch row takes one prompt, and cannot stream")
    row.prompt, row.sampling = call.prompts[0], call.sampling


def _api_at(url: Any) -> Api:
    for api in OPENAI_APIS:
        if url in (api.url, api.url.removeprefix("/v1")):  # Azure leaves out the /v1.
            return api
    raise ValueError(f"url must be one of {', '.join(api.url for api in OPENAI_APIS)}, not {shown(url)}")


def _prompt_settings(row: Row, data: Json, rules: Rules, columns: Columns) -> Json:
    """The prompt fields for a row whose prompt is a template's columns, a list of messages or ShareGPT's turns."""
    if columns.template is not None:
        text, spans = columns.prompt_of(data, rules.null_as_text)
        row.cell_spans = [] if rules.special_tokens_in_cells else spans
        return {"prompt": text}
    prompt = data.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and data.get("messages") is None:
        return {"prompt": None, "messages": prompt}
    has_prompt = any(data.get(name) is not None for name in PROMPT_KINDS if name in rules.settings)
    if data.get(CONVERSATIONS) is not None and not has_prompt:
        return {"messages": conversations.without_last_answer(data[CONVERSATIONS])}
    return {}


def _sampling_fields(settings: Json) -> Json:
    """The sampling fields among the settings, and those that other runtimes' settings translate to."""
    sampling = {name: value for name, value in settings.items() if name in SAMPLING_FIELDS}
    for name in settings:
        if name not in OWN_SETTINGS:
            for own, value in translate(name, settings[name]).items():
                if sampling.setdefault(own, value) != value:
                    raise ValueError(f"{own} and {name} disagree; give only one")
    return sampling


def _read_settings(row: Row, given: Json, chat: bool) -> None:
    """Gives the row its sampling fields and its prompt. With `chat`, a text prompt becomes a user's message."""
    settings = _checked_values(given)
    row.sampling = _sampling_fields(settings)
    row.prompt = prompt = {name: value for name, value in settings.items() if name in PROMPT_FIELDS}
    if "tools" in prompt:
        prompt["tools"] = conversations.tools_of(prompt["tools"])
    if "messages" in prompt:
        prompt["messages"] = conversations.messages_of(prompt["messages"])
    elif chat and isinstance(prompt.get("prompt"), str) and prompt["prompt"]:
        prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
    for name in SYSTEM_FIELDS:
        if "messages" not in prompt and name in given:  # A plain prompt has no place for a system message.
            row.metadata[name] = given[name]
        elif settings.get(name, "") != "":
            prompt["messages"] = conversations.with_system_message(prompt["messages"], settings[name])
    _add_template_variables(row, {name: settings[name] for name in TEMPLATE_VARIABLES if name in settings})


def _read_priority(row: Row, rules: Rules, is_cell: bool) -> None:
    """A whole number in `priority` orders the row. It stays metadata too, since a data set may have such a column."""
    value = row.metadata.get("priority")
    if value is None or "priority" in rules.data:
        return
    priority = _whole_numbers(_cell_value("priority", value) if is_cell else value)
    if type(priority) is int and abs(priority) <= -LEAST_PRIORITY:
        row.prompt["priority"] = priority


def _add_template_variables(row: Row, variables: Json | None) -> None:
    """Adds variables of the chat template to the row's prompt. The row's own values take precedence."""
    if variables and isinstance(own := row.prompt.get("chat_template_kwargs", {}), dict):
        row.prompt["chat_template_kwargs"] = variables | own
