"""A JSON schema lets through what JSON Schema says, in the forms that pydantic writes."""

import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.test_grammars import admitted_by


class Circle(pydantic.BaseModel):
    radius: int = 1
    shape: Literal["circle", "disc"] = "circle"


class Union(pydantic.BaseModel):
    shape: Literal["set"] = "set"
    operation: Literal["union"] = "union"
    parts: list["Shape"] = []


class Empty(pydantic.BaseModel):
    shape: Literal["set"] = "set"
    operation: Literal["empty"] = "empty"


Sets = Annotated[Union | Empty, pydantic.Field(discriminator="operation")]
Shape = Annotated[Circle | Sets, pydantic.Field(discriminator="shape")]
Union.model_rebuild()
Side = enum.Enum("Side", {"LEFT": "left", "RIGHT": "right"})
Tagged = Annotated[Circle, pydantic.Tag("dict")] | Annotated[int, pydantic.Tag("int")]
ByType = Annotated[Tagged, pydantic.Discriminator(lambda value: type(value).__name__)]
A_UUID = "3f2b8c1e-7d4a-4b6f-9a0c-5e1d2c3b4a59"


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Shape | None, {"radius": 2, "shape": "disc"}, {}),
        (Shape, {"shape": "set", "operation": "union", "parts": [{"shape": "circle"}]}, {"shape": "set"}),
        (dict[Side, dict[Literal["x", "y"], int]], {"right": {"x": 1, "y": 2}}, {"up": {}}),
        (tuple[ByType, ByType, Shape], [1, {"shape": "disc"}, {"shape": "disc"}], ["1", 1, {"shape": "disc"}]),
        (dict[Side, Circle], {"left": {"radius": 1}}, {"left": {"radius": "1"}}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (dict[uuid.UUID, int], {A_UUID: 1}, {"a": 1}),
        (pydantic.UUID4, A_UUID, A_UUID.replace("-4b", "-1b")),
        (pydantic.Base64Str, "aGk=", "aGk"),
        (pydantic.IPvAnyAddress, "::1", "host"),
        (tuple[pathlib.Path, bytes, pydantic.SecretStr], ["/a b", "c", "d"], ["/a b", "c", 1]),
        (Literal[tuple(f"label {number}" for number in range(2500))], "label 2499", "label 2500"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_pydantic_writes_is_enforced(llm, annotation, good, bad):
    adapter = pydantic.TypeAdapter(annotation)
    test = admitted_by(llm, json=adapter.json_schema())
    assert test(json.dumps(good)) and not test(json.dumps(bad))
    jsonschema.validate(good, adapter.json_schema())
    adapter.validate_json(json.dumps(good))


ANY_OBJECT = {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ANY_OBJECT, {"any": [1], "keys": {}}, []),
        ({"properties": {"extra": ANY_OBJECT | {"required": []}}}, {"extra": {"a": 1}}, {"other": 1}),
        ({"type": "object", "properties": {"secret": False}}, {"public": 1}, {"secret": 1}),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, 1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "-."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_admits_what_json_schema_says(llm, schema, good, bad):
    test = admitted_by(llm, json=schema)
    assert test(json.dumps(good)) and not test(json.dumps(bad))


def tagged(*values):
    return {"type": "object", "properties": {"tag": {"enum": list(values)}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [tagged("a", "b"), tagged("b")]}, "oneOf"),
        ({"oneOf": [{"oneOf": [tagged("a"), tagged("b")]}, ANY_OBJECT | {"additionalProperties": False}]}, "oneOf"),
        ({"name": "reply", "strict": True, "schema": {"type": "integer"}}, "under 'schema'"),
        ({"propertyNames": {"format": "date"}}, "propertyNames"),
    ],
    ids=["tags overlap", "an untagged union around", "wrapped", "keys with a format"],
)
def test_a_schema_that_would_not_be_enforced_is_refused(llm, schema, cause):
    with pytest.raises(ValueError, match=cause):
        admitted_by(llm, json=schema)
