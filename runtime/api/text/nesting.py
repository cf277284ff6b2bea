"""A limit on how deep a user's JSON nests, well inside Python's limit on recursion."""

from typing import Any

MAX_NESTING = 200
TOO_DEEP = f"the JSON nests deeper than the limit of {MAX_NESTING}"


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [member for group in members for member in group if isinstance(member, dict | list)]):
            return False
    return True
