"""How a job reads its rows and its checkpoint. The job file records the rules, and a job that is resumed keeps them."""

from collections.abc import Collection
from typing import NamedTuple

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.settings import ANY_GUIDED, EVERYDAY_NAMES, OPTIONAL_SETTINGS, SETTINGS
from runtime.model.sampling.params import PROMPT_KINDS, shown


class CheckpointRules(NamedTuple):
    own_adapter: bool = True  # This and the next two are the fields of `LoadRules`.
    avoids_overflow: bool = True
    refuses_unread_tensors: bool = True
    tekken_pattern: bool = True  # as in `ModelConfig`
    unused_defaults: list[str] = []  # noqa: RUF012 (never changed). Sampling fields that the checkpoint does not set.


class Rules(NamedTuple):
    settings: list[str]  # The fields that say what to run. Any other comes back as metadata.
    data: list[str]  # The fields that the user has said are data, whatever they are called.
    tsv_quotes: bool | None = None  # Whether a quote opens a TSV's cell. None is to tell that from the file.
    keeps_artefacts: bool = False  # Parquet's nulls and a table's spaces count as data, and Parquet's JSON as text.
    null_as_text: str | None = None  # What a null gives in a template. With None, it fails its row.
    special_tokens_in_cells: bool = False  # Whether a template's cell can spell one.
    ignores_settings_beside_body: bool = False  # In OpenAI's batch format.
    separate_reasoning: bool = True  # In a plain chat in OpenAI's batch format.

    def is_setting(self, name: str) -> bool:
        is_guided = name.startswith("guided_") and ANY_GUIDED in self.settings and name not in self.data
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
    usual_settings = {*SETTINGS, ANY_GUIDED} - {*data, *data_beside_template}
    return Rules(sorted({*usual_settings, *setting_columns}), sorted(data), tsv_quotes)
