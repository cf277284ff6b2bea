"""How a job reads its rows and its checkpoint. The job file records the rules, and a job that is resumed keeps them."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.settings import EVERYDAY_NAMES, OPTIONAL_SETTINGS, SETTINGS, SYSTEM_FIELDS, UNCLEAR_NAMES
from runtime.engine.params import PROMPT_KINDS, shown


def in_snake_case(name: str) -> str:
    """`maxTokens`, `Max Tokens` and `max-tokens` all give `max_tokens`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name.strip()).lower()


class CheckpointRules(NamedTuple):
    own_adapter: bool = True  # This and the next two are the fields of `LoadRules`.
    avoids_overflow: bool = True
    refuses_unread_tensors: bool = True
    tekken_pattern: bool = True  # as in `ModelConfig`
    unused_defaults: list[str] = []  # noqa: RUF012 (never changed). Sampling fields that the checkpoint does not set.


class Rules(NamedTuple):
    settings: list[str]  # The fields that say what to run. Any other comes back as metadata.
    unclear: list[str]  # Patterns for the names that may be meant as settings or as data. Such a field fails its row.
    data: list[str]  # The fields that the user has said are data, whatever they are called.
    tsv_quotes: bool | None = None  # Whether a quote opens a TSV's cell. None is to tell that from the file.
    keeps_artefacts: bool = False  # Parquet's nulls, and the spaces after a CSV's delimiters, count as data.
    null_as_text: str | None = None  # What a null gives in a template. With None, it fails its row.
    special_tokens_in_cells: bool = False  # Whether a template's cell can spell one.
    ignores_settings_beside_body: bool = False  # In OpenAI's batch format.
    separate_reasoning: bool = True  # In a plain chat in OpenAI's batch format.

    def is_unclear(self, name: str) -> bool:
        if name in self.settings or name in self.data:
            return False
        plain_name = in_snake_case(name)
        return any(fnmatchcase(plain_name, each) if "*" in each else plain_name == each for each in self.unclear)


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
    if columns.template is None:
        usual, unclear = set(SETTINGS), {*UNCLEAR_NAMES, *OPTIONAL_SETTINGS}
    else:
        usual, unclear = set(SETTINGS) - {*EVERYDAY_NAMES, *PROMPT_KINDS}, set()
    misspelt = usual - {*PROMPT_KINDS, *SYSTEM_FIELDS}
    settings = (usual - data) | set(setting_columns)
    return Rules(sorted(settings), sorted({*unclear, *misspelt, "guided_*"}), sorted(data), tsv_quotes)
