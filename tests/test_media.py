"""An image, sound, video or file is an error in every interface, wherever a client puts it."""

import json

import numpy as np
import pytest

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input.records import record_of
from runtime.api.jobs.rows import parse_record
from runtime.api.jobs.settings import rules_for
from runtime.api.server.c_bridge import _parse_row
from runtime.api.server.openai.calls import parse_chat
from tests.support import frontend_of

HELLO = {"role": "user", "content": "Hello"}
TEXT = {"type": "text", "text": "Hello"}
MCP_IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}


def row_of(fields, columns=None, **flags):
    columns = columns or Columns()
    record = record_of(number=0, line=1, text=json.dumps(fields))
    return parse_record(record, rules=rules_for(columns, **flags), columns=columns)


@pytest.mark.parametrize(
    "message",
    [
        HELLO | {"images": ["AAAA"]},
        HELLO | {"images": np.zeros((1, 2, 2))},
        HELLO | {"attachments": [{"file_id": "a"}]},
        HELLO | {"content": [TEXT, {"type": "video", "video": "a.mp4"}]},
        HELLO | {"content": [TEXT, {"type": "file", "file": {"file_id": "a"}}]},
        HELLO | {"content": [TEXT, {"type": "input_audio", "input_audio": {"data": "AAAA"}}]},
        HELLO | {"content": [TEXT | {"image_url": "a.png"}]},
        {"role": "tool", "content": MCP_IMAGE},
        {"role": "tool", "content": ["Here.", MCP_IMAGE, {"type": "resource"}]},
    ],
)
def test_media_in_a_message_is_refused(llm, message):
    with pytest.raises(ValueError, match=r"only text is taken|not text"):
        llm.chat([message])


@pytest.mark.parametrize("name", ["multi_modal_data", "images", "image", "image_data", "audio", "video_url", "files"])
def test_media_beside_a_prompt_is_refused(llm, name):
    fields, cause = {"messages": [HELLO], name: ["a.png"]}, f"'{name}', and only text is taken"
    for submit in (llm.generate, parse_chat):
        with pytest.raises(ValueError, match=cause):
            submit(fields)
    with pytest.raises(ValueError, match=cause):
        _parse_row(1, json.dumps(fields).encode(), None)
    batch_row = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [HELLO]}}
    for row in (fields, batch_row | {"body": fields}, batch_row | {name: ["a.png"]}):
        assert cause in row_of(row).error


def test_media_in_a_data_set_is_refused_unless_it_is_called_data():
    assert "only text" in row_of({"conversations": [{"from": "human", "value": "Hello", "image": "a.png"}]}).error
    fields, columns = {"text": "Hello", "image": "a.png"}, Columns("Say {text}")
    assert "--metadata-columns" in row_of(fields, columns).error
    row = row_of(fields, columns, metadata_columns=["image"])
    assert (row.error, row.metadata) == (None, fields)


def test_what_only_resembles_media_is_taken(llm):
    assert row_of({"prompt": "Hello", "images": [], "file": "a.txt"}).metadata == {"file": "a.txt"}
    listing = [{"type": "image", "name": "a.png"}, {"type": "folder", "name": "b"}]
    messages = [HELLO | {"images": [], "content": [TEXT | {"image": None}]}, {"role": "tool", "content": listing}]
    assert json.dumps(listing) in frontend_of(llm).intake.tokenise({"messages": messages}).text
