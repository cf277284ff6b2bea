"""What all code that reads a user's JSON shares: a limit on its depth, and ways to look into a schema."""

from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

MAX_NESTING = 200  # This is well inside Python's limit on recursion.
TOO_DEEP = f"the JSON nests deeper than the limit of {MAX_NESTING}"


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return False
    return True


def check_nesting(value: Any) -> None:
    if nests_too_deeply(value):
        raise ValueError(TOO_DEEP)


def referred_to(reference: Any, root: Json) -> Any:
    """What a `$ref` points at within the schema `root`, or None."""
    document, *steps = unquote(str(reference)).split("/")
    target: Any = root if document == "#" else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def properties_of(schema: Json) -> Json:
    """A schema's `properties`, or none if they are missing or malformed."""
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def listed_values(schema: Json) -> list[Any] | None:
    """The only values that a schema admits, if it lists them with `const` or `enum`."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None
