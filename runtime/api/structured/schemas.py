"""A JSON schema as it is enforced: more narrowly than it is written, and never more widely."""

import json
from collections.abc import Iterator
from typing import Any

from runtime.api.nesting import TOO_DEEP, nests_too_deeply
from runtime.api.structured.depth import check_parts

Schema = dict[str, Any]
# One way to space the output. So more of it is forced, and a model cannot go on for ever with white space.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BY_PLACE = ("items", "prefixItems", "additionalProperties", "anyOf")
_COMBINING = {"allOf", "oneOf", "not", "if"}
_SPEAKS_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}


def _parts(schema: Any) -> Iterator[Schema]:
    """The schema, and those within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([list(schema[key].values()) for key in _BY_NAME if isinstance(schema.get(key), dict)])
        yield from _parts([schema.get(key) for key in _BY_PLACE])


def _combines(part: Schema) -> bool:
    """Whether several schemas speak of one value. Narrowing one might then contradict another."""
    has_own_keys = part.keys() & {"properties", "required", *_SPEAKS_OF_OTHER_KEYS}
    return bool(part.keys() & _COMBINING or (has_own_keys and part.keys() & {"$ref", "anyOf"}))


def _lists_its_keys(part: Schema) -> bool:
    properties, required = part.get("properties"), part.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or part.keys() & _SPEAKS_OF_OTHER_KEYS:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def enforced(text: str) -> Schema:
    """An object that lists its properties gets no others, unless it says that it may."""
    check_parts(text, ("{", "true"), "schemas")
    schema = json.loads(text)
    if nests_too_deeply(schema):
        raise ValueError(TOO_DEEP)
    parts = list(_parts(schema))
    if not any(map(_combines, parts)):
        for part in filter(_lists_its_keys, parts):
            part["additionalProperties"] = False
    return {"x-guidance": _SPACING} | schema
