"""What a function's schema says of each argument, and the argument's value from the text that a model wrote."""

import ast
import json
from itertools import product
from typing import Any, NamedTuple

from runtime.api.text.json_values import Json, listed_values, properties_of, referred_to
from runtime.api.text.structured.schemas import enforced
from runtime.model.sampling.params import check_schema

_MOST_SCHEMAS = 256  # The limit on subschemas for one value, since references can form a cycle and unions multiply.
_DEFINITIONS = "$defs", "definitions"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema", "$comment"}
_INCOMPLETE = {"allOf": True}  # A choice has this in place of any rules that could not be merged into it.
_LENGTHS = {"minLength", "maxLength"}
_STRING_RULES = {"enum", "const", *_LENGTHS, "pattern", "format", "allOf", "oneOf", "not", "if"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SAYING_NOTHING_OF_KEYS = {"type", "properties", "required", "title", "description", "$schema"}


def schema_of(function: Json) -> Json:
    """The schema of a function's arguments, as a grammar enforces it.

    pydantic and MCP describe a function that takes no arguments by empty `properties`, so here those admit no keys.
    """
    given = json.loads(check_schema("parameters", function.get("parameters") or {"properties": {}}))
    takes_none = given.get("properties") == {} and given.keys() <= _SAYING_NOTHING_OF_KEYS and not given.get("required")
    schema = {"type": "object"} | given
    if takes_none:
        schema["additionalProperties"] = False
    return enforced(json.dumps(schema))


def _merged(schemas: tuple[Json, ...]) -> Json:
    merged: Json = {}
    for schema in schemas:
        differ = any(merged.get(key, rule) != rule for key, rule in schema.items())
        properties = properties_of(merged) | properties_of(schema)
        merged |= schema
        if differ:
            merged |= _INCOMPLETE
        if properties:
            merged["properties"] = properties
    return merged


def _choices(schema: Any, root: Json) -> list[Json]:
    """Flattens a schema into a union of "choices" with no references or unions. They may admit more than it does."""
    followed = 0

    def expand(schema: Any) -> list[Json]:
        nonlocal followed
        followed += 1
        if followed > _MOST_SCHEMAS or not isinstance(schema, dict):
            return [_INCOMPLETE]
        own = {key: rule for key, rule in schema.items() if key not in {"$ref", "allOf", "anyOf", *_ANNOTATIONS}}
        parts = [referred_to(schema["$ref"], root)] if "$ref" in schema else []
        parts += schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        unions = [[part] for part in parts]
        unions += [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)]
        choices = [own]
        for union in unions:
            members = [choice for member in union for choice in expand(member)]
            if len(choices) * len(members) > _MOST_SCHEMAS:
                return [_INCOMPLETE]
            choices = list(map(_merged, product(choices, members)))
        return [*choices, {"type": "null"}] if schema.get("nullable") is True else choices

    return expand(schema)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def types_of(choice: Json) -> set[str]:
    declared = choice.get("type")
    if isinstance(declared, str | list):
        names = {str(name).lower() for name in (declared if isinstance(declared, list) else [declared])}
        types = {"string" if name == "str" else name for name in names}
    elif (members := listed_values(choice)) is not None:
        types = set(map(_type_of, members))
    else:
        types = {*_TYPES.values(), "null"}
    return types | {"integer"} if "number" in types else types


def typed_values_of(choice: Json) -> list[Any]:
    """The values that a choice lists and that also have its type."""
    return [member for member in listed_values(choice) or () if _type_of(member) in types_of(choice)]


def literal(text: str) -> Any:
    """A value in JSON, or as Python spells it. Raises ValueError for any other text."""
    try:
        if text.lower() in _CONSTANTS:
            return _CONSTANTS[text.lower()]
        try:
            return json.loads(text)
        except ValueError:
            if not text.startswith(tuple("[{('\"")):
                raise
        return _python_value(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:  # Deep nesting gives a MemoryError.
        raise ValueError("not a literal") from error


def _python_value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_python_value, items))
        case ast.Dict(keys=keys, values=values):
            return {str(_python_value(key)): _python_value(value) for key, value in zip(keys, values, strict=True)}
    raise ValueError("not a literal")


class Parameter:
    """The schema of a function's whole arguments, or of one value within them."""

    def __init__(self, schema: Any, root: Json) -> None:
        self._root = root
        self.choices = _choices(schema, root)
        self._types = {name for choice in self.choices for name in types_of(choice)}

    @classmethod
    def of_function(cls, function: Json) -> "Parameter":
        given = function.get("parameters") or {}
        root = json.loads(given) if isinstance(given, str) else given
        return cls(root, root)

    def declares(self, key: str) -> bool:
        return any(key in properties_of(choice) for choice in self.choices)

    def member(self, key: str | None) -> "Parameter":
        """The schema of this object's value under `key`. None stands for any key that is not declared."""

        def schema_in(choice: Json) -> Any:
            others = {} if "patternProperties" in choice else choice.get("additionalProperties", {})
            return others if key is None else properties_of(choice).get(key, others)

        schemas = [schema_in(choice) for choice in self.choices if "object" in types_of(choice)]
        return Parameter({"anyOf": [each for each in schemas if each is not False] or [{}]}, self._root)

    def _item(self) -> "Parameter":
        arrays = [choice for choice in self.choices if "array" in types_of(choice)]
        return Parameter({"anyOf": [{} if "prefixItems" in each else each.get("items") for each in arrays]}, self._root)

    @property
    def is_bare_string(self) -> bool:
        """Whether the value may be a string whose rules a grammar can enforce with no quotes around it.

        Beside other types, a bare `3` is read as a number. That is safe if there are no rules, or only enums.
        """
        if "string" not in self._types:
            return False
        if self._types <= {"string", "null"}:
            return all(map(_has_simple_string_rules, self.choices))
        has_no_rules = all(choice.keys() <= {"type"} for choice in self.choices)
        return has_no_rules or all(_only_lists_values(choice) or choice == {"type": "null"} for choice in self.choices)

    def from_text(self, text: str) -> Any:
        """The value that a text stands for, in a syntax whose strings need no quotes."""
        if any(text in (listed_values(choice) or ()) for choice in self.choices):
            return text
        try:
            value = literal(text.strip())
        except ValueError:
            return text
        if isinstance(value, str):
            return value if text.startswith('"') and not self.is_bare_string else text
        is_a_word = text.strip() not in ("null", "None") and value is None  # The word "none" is a string too.
        if "string" in self._types and (_type_of(value) not in self._types or is_a_word):
            return text
        return value

    def typed(self, value: Any) -> Any:
        """Corrects the type of a value that is only misspelt, such as "3" for 3. Any other value stays as it is."""
        if _type_of(value) not in self._types:
            value = next((each for each in _respellings(value) if _type_of(each) in self._types), value)
        if _type_of(value) not in self._types:
            return value
        if isinstance(value, dict) and any(choice.keys() - _INCOMPLETE.keys() for choice in self.choices):
            return {key: self.member(key).typed(member) for key, member in value.items()}
        if isinstance(value, list) and any("items" in choice for choice in self.choices):
            return list(map(self._item().typed, value))
        return value


def _only_lists_values(choice: Json) -> bool:
    """Whether the choice's only rule is a list of values, none of which might hold a closing tag."""
    return choice.keys() - {"type"} in ({"enum"}, {"const"}) and "<" not in json.dumps(listed_values(choice))


def _has_simple_string_rules(choice: Json) -> bool:
    rules = {key: rule for key, rule in choice.items() if key in _STRING_RULES}
    has_only_lengths = all(key in _LENGTHS and isinstance(rule, int) for key, rule in rules.items())
    return _only_lists_values(rules) or (has_only_lengths and rules.get("minLength", 0) <= 1)


def _respellings(value: Any) -> list[Any]:
    """The values of other types that a model may have meant."""
    if isinstance(value, str):
        try:
            parsed = int(value) if value.strip().isdecimal() else literal(value.strip())
        except ValueError:
            return []
        return [] if isinstance(parsed, str) else [parsed, *_respellings(parsed)]
    if type(value) is float and value.is_integer():
        return [int(value)]
    if type(value) is int:
        return [str(value), bool(value)] if value in (0, 1) else [str(value)]
    return []


class ListedParameters(NamedTuple):
    """An object's schema as one schema for each key."""

    schemas: dict[str, Json]
    required: list[str]
    others: Json | None  # The schema of any other key's value, or None if there may be no other key.


def listed_by_key(schema: Json) -> ListedParameters | None:
    """What a schema says of each key, or None if that is malformed or it requires a key that it does not describe."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    schemas = {key: each if isinstance(each, dict) else {} for key, each in properties.items() if each is not False}
    if not all(isinstance(key, str) and key in schemas for key in required):
        return None
    others = schema.get("additionalProperties", True)
    if others is False or len(schemas) < len(properties):
        return ListedParameters(schemas, required, None)
    return ListedParameters(schemas, required, others if isinstance(others, dict) else {})


def listed_parameters(function: Json) -> ListedParameters | None:
    """The schema split by key, or None if it has a rule about several keys or a `$ref` outside its definitions."""
    root = schema_of(function)
    choices = _choices({key: rule for key, rule in root.items() if key not in (*_DEFINITIONS, "x-guidance")}, root)
    if len(choices) != 1 or choices[0].keys() - {"type", "properties", "required", "additionalProperties"}:
        return None
    text = json.dumps(root)
    references_to_definitions = sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
    if text.count('"$ref": ') > references_to_definitions:
        return None
    return listed_by_key(choices[0]) if choices[0]["type"] == "object" else None
