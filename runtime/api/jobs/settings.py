"""Which fields of a row are settings, and what the settings of other runtimes mean here."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any, NamedTuple

from runtime.api.jobs.columns import Columns
from runtime.api.server.openai.calls import STRUCTURE_NAMES, structure_of
from runtime.api.text.media import MEDIA_FIELDS
from runtime.checks import shown
from runtime.model.sampling.params import PROMPT_FIELDS, PROMPT_KINDS, SamplingParams

SAMPLING_FIELDS = tuple(option.name for option in fields(SamplingParams))
SYSTEM_FIELDS = ("system", "system_prompt")
_MAX_TOKENS_ALIASES = ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict")
# The settings that cannot be honoured, each with its default value, which is accepted.
_UNSUPPORTED: dict[str, Any] = {
    "function_call": "none", "structural_tag": None, "logits_processors": [], "bad_words_ids": [], "top_logprobs": 0,
    "best_of": 1, "use_beam_search": False, "num_beams": 1, "num_return_sequences": 1, "truncate_prompt_tokens": None,
    "min_new_tokens": 0, "typical_p": 1, "length_penalty": 1, "no_repeat_ngram_size": 0, "repeat_penalty": 1,
    "stop_sequences": [], "stop_strings": [], "sampling_params": {}, "extra_body": {}, "lora_request": None,
    "lora_path": None, "prompt_embeds": None,
}  # fmt: skip
TEMPLATE_VARIABLES = ("enable_thinking",)
REQUEST_FIELDS = (*PROMPT_FIELDS, *SAMPLING_FIELDS)
OWN_SETTINGS = (*REQUEST_FIELDS, *SYSTEM_FIELDS, *TEMPLATE_VARIABLES)
SETTINGS = (*OWN_SETTINGS, *_MAX_TOKENS_ALIASES, *STRUCTURE_NAMES, "do_sample", *_UNSUPPORTED, *MEDIA_FIELDS)
# vLLM's constraints have names of this form, so an unknown one is refused.
_ANY_GUIDED = "guided_*"

# These settings have names that a data set may use for something else.
EVERYDAY_NAMES = ("temperature", "n", "seed", "stop", "system")
# These are SGLang's and llama.cpp's constraints, each with its name in `structured_outputs`. Data sets have such
# columns too, so they are settings only if --setting-columns names them.
OPTIONAL_SETTINGS = {"json_schema": "json", "regex": "regex", "grammar": "grammar", "ebnf": "grammar"}
# Other runtimes have settings of these names, and data sets have such columns too. In a job they are metadata.
UNCLEAR_NAMES = (
    "functions", "echo", "suffix", "max_length", "generation_config", "reasoning_effort", "chat_template",
    "add_special_tokens", "eos_token_id",
)  # fmt: skip


class Rules(NamedTuple):
    """How a job reads its rows. The last six fields differ from their defaults only in a job from an older release."""

    settings: list[str]  # The fields that say what to run. Any other comes back as metadata.
    data: list[str]  # The fields that the user has said are data, whatever they are called.
    tsv_quotes: bool | None = None  # Whether a quote opens a TSV's cell. With None, the file's content decides.
    keeps_artefacts: bool = False  # Parquet's nulls and a table's spaces count as data, and Parquet's JSON as text.
    null_as_text: str | None = None  # What a null gives in a template. With None, a null fails its row.
    special_tokens_in_cells: bool = False  # Whether a cell that fills a template can spell a special token.
    ignores_settings_beside_body: bool = False  # Whether a row in OpenAI's batch format may have settings there.
    separate_reasoning: bool = True  # The default for a chat in OpenAI's batch format.
    writes_parsed: bool = True  # Whether a row under a schema has its value beside its text.

    def is_setting(self, name: str) -> bool:
        is_guided = name.startswith("guided_") and _ANY_GUIDED in self.settings and name not in self.data
        return is_guided or name in self.settings


def rules_for(
    columns: Columns,
    setting_columns: Collection[str] = (),
    metadata_columns: Collection[str] = (),
    tsv_quotes: bool | None = None,
) -> Rules:
    """The rules of a new job. A file for a template is a data set, so its everyday names are data."""
    for name in setting_columns:
        if name not in (*SETTINGS, *OPTIONAL_SETTINGS) or name in PROMPT_KINDS:
            raise ValueError(f"--setting-columns names {shown(name)}, which is not a setting that can be honoured")
        if name in metadata_columns:
            raise ValueError(f"--setting-columns and --metadata-columns both name {shown(name)}")
    data = {*metadata_columns, *columns.in_template}
    data_beside_template = () if columns.template is None else (*EVERYDAY_NAMES, *PROMPT_KINDS)
    usual_settings = {*SETTINGS, _ANY_GUIDED} - {*data, *data_beside_template}
    return Rules(sorted({*usual_settings, *setting_columns}), sorted(data), tsv_quotes)


def translate(name: str, value: Any) -> dict[str, Any]:
    """The sampling fields that mean the same as another runtime's setting."""
    if name in _MAX_TOKENS_ALIASES:
        return {"max_tokens": value}
    if name in STRUCTURE_NAMES:
        return structure_of(name, value)
    if name in OPTIONAL_SETTINGS:
        return {"structured_outputs": {OPTIONAL_SETTINGS[name]: value}}
    if name == "do_sample":
        return {} if value else {"temperature": 0}
    if value == _UNSUPPORTED.get(name):
        return {}
    raise ValueError(f"{shown(name)} is not supported")
