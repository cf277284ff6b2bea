"""Refuses images, sound, video and files, wherever clients put them. A model is given only text."""

from collections.abc import Collection, Mapping
from typing import Any

from runtime.checks import shown

_KINDS = ("image", "audio", "video")
_ENDINGS = ("", "s", "_url", "_urls", "_data")
# These fields carry media in other runtimes' requests, and in data sets.
MEDIA_FIELDS = (
    *(kind + ending for kind in _KINDS for ending in _ENDINGS),
    *("input_audio", "files", "file_data", "attachments", "multi_modal_data"),
)
# Within a message, `file` is one too. Beside a prompt it usually says where the row came from.
MEDIA_IN_A_MESSAGE = (*MEDIA_FIELDS, "file", "experimental_attachments")


def refuse_media(
    fields: Mapping[str, Any], where: str, names: Collection[str] = MEDIA_FIELDS, advice: str = ""
) -> None:
    """Raises ValueError if one of the fields with these `names` is set."""
    for name in fields.keys() & names:
        is_empty = fields[name] is None or (isinstance(fields[name], str | list | tuple | dict) and not fields[name])
        if not is_empty:
            raise ValueError(
                f"{where} has {shown(name)}, and only text is taken: no image, audio, video or file{advice}"
            )


def is_media_part(value: Any) -> bool:
    """Whether a value is a content part that holds an image, sound or video, as OpenAI, Anthropic and MCP write one."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type")).removeprefix("input_").removesuffix("_url")
    return kind in _KINDS and bool(value.keys() & {"data", "source", *MEDIA_FIELDS})
