"""A JSON schema as it is enforced: more narrowly than it is written, and never more widely."""

import json
from collections.abc import Iterator
from typing import Any

from runtime.api.text.json_values import check_nesting, properties_of
from runtime.api.text.structured.depth import check_parts, parts_in
from runtime.api.text.structured.schema_rewrites import Schema, rewrite

# The output has one spacing, so more of it is forced, and a model cannot write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These keywords hold subschemas: the first kind in an object, and the second alone or in a list.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BY_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WRAPPERS = ("schema", "json_schema", "parameters", "input_schema")  # APIs put a schema under these keys.
# Each bound on a number has -1 if it is a lower bound, and 1 if it is an upper one.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_EXACT = 2**53
_COMBINING = {"allOf", "oneOf", "not", "if"}
_SPEAKS_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}


def _values(value: Any) -> Iterator[Any]:
    """A JSON value, and all within it."""
    yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _values(member)


def _parts_of(schema: Schema) -> int:
    """The parts that one schema counts for: itself, its keys that have no subschema, and its patterns' parts."""
    properties = properties_of(schema)
    by_pattern = schema.get("patternProperties")
    required = schema.get("required")
    described = {name for name, each in properties.items() if isinstance(each, dict)}
    names = set(properties)
    if isinstance(required, list):
        names |= {name for name in required if isinstance(name, str)}
    patterns = [schema.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())]
    return 1 + len(names - described) + sum(parts_in(each) for each in patterns if isinstance(each, str))


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT


def _keep_numbers_exact(schema: Schema) -> None:
    """Narrows a bound that llguidance's doubles would round, such as int64's, and refuses any other such number."""
    for keyword, side in _BOUNDS.items():
        if _is_inexact(schema.get(keyword)) and schema[keyword] * side > 0:
            schema[keyword] = _LARGEST_EXACT * side
    for keyword in (*_BOUNDS, "const", "enum", "multipleOf"):
        is_property = keyword != "const" and isinstance(schema.get(keyword), dict)
        if not is_property and any(map(_is_inexact, _values(schema.get(keyword)))):
            raise ValueError(f"the schema's {keyword} holds a number beyond 2^53, which cannot be enforced exactly")


def _schemas(schema: Any) -> Iterator[Schema]:
    """The schema, and those within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _schemas(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _schemas([list(schema[key].values()) for key in _BY_NAME if isinstance(schema.get(key), dict)])
        yield from _schemas([schema.get(key) for key in _BY_PLACE])


def _combines(schema: Schema) -> bool:
    """Whether several schemas speak of one value. Narrowing one might then contradict another."""
    has_own_keys = schema.keys() & {"properties", "required", *_SPEAKS_OF_OTHER_KEYS}
    return bool(schema.keys() & _COMBINING or (has_own_keys and schema.keys() & {"$ref", "anyOf"}))


def _lists_its_keys(schema: Schema) -> bool:
    properties = properties_of(schema)
    required = schema.get("required", [])
    if not isinstance(required, list) or schema.keys() & _SPEAKS_OF_OTHER_KEYS:
        return False
    lists_some = any(each is not False for each in properties.values())
    return lists_some and all(isinstance(name, str) and name in properties for name in required)


def _refuse_a_wrapper(schema: Schema) -> None:
    """Refuses a schema inside an API's wrapper. Unknown keywords are ignored, so the wrapper would admit anything."""
    if schema.keys() & {"type", "properties", "$ref", "enum", "const", *_BY_PLACE}:
        return
    for name in _WRAPPERS:
        if isinstance(schema.get(name), dict):
            raise ValueError(f"the schema is wrapped in an object; give only what stands under {name!r}")


def enforced(text: str) -> Schema:
    """The schema to give llguidance. An object that lists some properties gets no others, unless it allows them."""
    schema = json.loads(text)
    check_nesting(schema)
    _refuse_a_wrapper(schema)
    objects = [each for each in _values(schema) if isinstance(each, dict)]  # A `$ref` can point at any of these.
    check_parts(sum(map(_parts_of, objects)))
    for each in objects:
        _keep_numbers_exact(each)
    subschemas = list(_schemas(schema))
    rewrite(schema, subschemas)
    if not any(map(_combines, subschemas)):
        for each in filter(_lists_its_keys, subschemas):
            each["additionalProperties"] = False
    return {"x-guidance": _SPACING} | schema
