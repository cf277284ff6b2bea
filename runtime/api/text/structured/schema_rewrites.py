"""Rewrites keywords that pydantic and its like write, and llguidance lacks, as keywords that llguidance has.

A rewritten schema may admit fewer values, and never admits more. What no rewrite fits is left for llguidance to refuse.
"""

from typing import Any

from runtime.api.text.json_values import listed_values, properties_of, referred_to
from runtime.api.text.structured.depth import check_parts

Schema = dict[str, Any]

_HEX = "[0-9a-fA-F]"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-VERSION{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
_FORMATS_OF_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")
_NARROWER_FORMATS = {"multi-host-uri": ["uri"], "ipvanyaddress": ["ipv4", "ipv6"]}
_DECIMAL_WITH_LOOKAHEAD = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # pydantic 2.12 writes this for a Decimal.
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_MAX_UNION_DEPTH = 8
_SCALAR_TYPES = ("string", "number", "integer", "boolean", "null")


def rewrite(root: Schema, subschemas: list[Schema]) -> None:
    """Changes the schema in place. `subschemas` has the root and every schema within it."""
    keys = 0
    for schema in subschemas:
        _rewrite_format(schema)
        if schema.get("pattern") == _DECIMAL_WITH_LOOKAHEAD:
            schema["pattern"] = r"^[+-]?[0-9]+(\.[0-9]+)?$"
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        keys += _rewrite_property_names(schema, root)
        check_parts(keys)
    _rewrite_unions([schema for schema in subschemas if isinstance(schema.get("oneOf"), list)], root)


def _resolved(schema: Any, root: Schema) -> Schema:
    """What a plain reference within the document points at, or else the schema itself. It is empty if unknown."""
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
        schema = referred_to(schema["$ref"], root)
    return schema if isinstance(schema, dict) else {}


def _rewrite_format(schema: Schema) -> None:
    name = str(schema.get("format"))
    if name in _FORMATS_OF_ANY_TEXT:
        del schema["format"]
    elif name in _FORMAT_PATTERNS and "pattern" not in schema:
        del schema["format"]
        schema["pattern"] = f"^{_FORMAT_PATTERNS[name]}$"
    elif name in _NARROWER_FORMATS and "anyOf" not in schema:
        del schema["format"]
        schema["anyOf"] = [{"format": each} for each in _NARROWER_FORMATS[name]]


def _key_pattern(rules: Schema) -> Any:
    """The pattern that says all of a key's rules, or None."""
    if rules.keys() == {"pattern"}:
        return rules["pattern"]
    if rules == {"format": "uuid"}:
        return f"^{_UUID.replace('VERSION', _HEX)}$"
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _rewrite_property_names(schema: Schema, root: Schema) -> int:
    """Rewrites the rules for a dict's keys, as in `dict[Color, int]`. Returns how many keys the schema now lists."""
    names = _resolved(schema.get("propertyNames"), root)
    if not names or names.get("type", "string") != "string":
        return 0
    rules = {key: rule for key, rule in names.items() if key not in {"type", *_ANNOTATIONS}}
    if not rules:
        del schema["propertyNames"]
    if not rules or schema.get("properties") or schema.get("patternProperties"):
        return 0
    listed = listed_values(rules) if len(rules) == 1 else None
    if listed is None and not isinstance(_key_pattern(rules), str):
        return 0
    keyword, keys = ("patternProperties", [_key_pattern(rules)]) if listed is None else ("properties", listed)
    value = _reference_to(schema.get("additionalProperties", {}), root)
    del schema["propertyNames"]
    schema |= {keyword: {key: value for key in keys if isinstance(key, str)}, "additionalProperties": False}
    return len(keys)


def _reference_to(schema: Any, root: Schema) -> Schema:
    """Moves a schema into the root, so that many keys can have it without a copy for each."""
    if not isinstance(moved := root.setdefault("x-values", {}), dict):
        raise ValueError("a schema's x-values must be an object")
    name = str(len(moved))
    while name in moved:
        name += "_"
    moved[name] = schema
    return {"$ref": f"#/x-values/{name}"}


def _members(branch: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """A union's branch as a flat list of schemas, since a branch may itself be a union."""
    schema = _resolved(branch, root)
    inner = schema.get("oneOf", schema.get("anyOf"))
    if not (inner and isinstance(inner, list)) or depth == _MAX_UNION_DEPTH:
        return [schema]
    members: list[Schema] = []
    for each in inner:
        members += _members(each, root, depth + 1)
        check_parts(len(members))
    return members


def _scalar_values(schema: Schema) -> list[Any] | None:
    """The only values that a schema admits, if it lists some and all are scalars."""
    values = listed_values(schema)
    return values if values and not any(isinstance(each, dict | list) for each in values) else None


def _tag_values(member: Schema, tag: str, root: Schema) -> set[Any] | None:
    """The values that an object's property can have, if it lists them and all are scalars."""
    values = _scalar_values(_resolved(properties_of(member).get(tag), root))
    is_usable = member.get("type") == "object" and isinstance(member.get("required", []), list)
    return set(values) if values and is_usable else None


def _tag_of(branches: list[list[Schema]], root: Schema) -> str | None:
    """A property whose value tells which branch an object belongs to."""

    def tells_apart(tag: str) -> bool:
        taken: set[Any] = set()
        for members in branches:
            by_member = [_tag_values(member, tag, root) for member in members]
            own = set[Any]().union(*filter(None, by_member))
            if not all(by_member) or own & taken:
                return False
            taken |= own
        return True

    first_member = next((member for members in branches for member in members), {})
    return next(filter(tells_apart, properties_of(first_member)), None)


def _is_scalar(member: Schema) -> bool:
    return member.get("type") in _SCALAR_TYPES or _scalar_values(member) is not None


def _differ_in_type(branches: list[list[Schema]]) -> bool:
    """Whether a value's type tells which branch it belongs to. An integer is a number too."""
    types = [{str(member.get("type")).replace("integer", "number") for member in members} for members in branches]
    all_types = [name for names in types for name in names]
    return len(set(all_types)) == len(all_types) and {*_SCALAR_TYPES, "object", "array"}.issuperset(all_types)


def _rewrite_unions(unions: list[Schema], root: Schema) -> None:
    """A discriminated union becomes an `anyOf` whose tag is required, so that no value fits two of its branches.

    A tag with a default is optional as pydantic writes it, and `{}` then fits every branch.
    """
    tagged, parts = [], 0
    for union in unions:
        branches = []
        for branch in union["oneOf"]:
            branches.append(_members(branch, root))
            parts += len(branches[-1])
            check_parts(parts)
        has_reference = any(isinstance(branch, dict) and "$ref" in branch for branch in union["oneOf"])
        # llguidance does not follow a $ref to find that a union's branches differ in type.
        if "anyOf" not in union and has_reference and _differ_in_type(branches):
            union["anyOf"] = union.pop("oneOf")
        elif "anyOf" not in union and (tag := _tag_of(branches, root)) is not None:
            tagged.append((union, tag, branches))
        elif sum(not all(map(_is_scalar, members)) for members in branches) > 1:
            return  # A newly required tag might make this union's branches look disjoint when they are not.
    for union, tag, branches in tagged:
        union["anyOf"] = union.pop("oneOf")
        union.pop("discriminator", None)  # llguidance follows no recursion through an unknown keyword.
        for member in (member for members in branches for member in members):
            if tag not in member.setdefault("required", []):
                member["required"].append(tag)
