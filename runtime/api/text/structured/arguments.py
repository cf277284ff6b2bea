"""The grammar of arguments that are written key by key, from a `KeyedArguments` of `tools/syntaxes.py`."""

import json
from functools import cache

from runtime.api.text.json_values import Json, listed_values
from runtime.api.text.structured.writer import GrammarWriter, lacking, pattern, quoted
from runtime.api.text.tools.parameters import (
    ListedParameters,
    Parameter,
    listed_by_key,
    schema_of,
    typed_values_of,
    types_of,
)
from runtime.api.text.tools.syntaxes import KeyedArguments

_DEEPEST_QUOTED = 4  # A value that lies deeper in the arguments is JSON. A schema that refers to itself needs a limit.
_SCALARS = {"integer", "number", "boolean", "null"}
_NUMBER_RULES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OBJECT_RULES = {"properties", "required", "additionalProperties"}
# A value can be written with a format's own quote if its schema has only these rules.
_QUOTED_RULES = {"type", "minLength", "maxLength", "items", "minItems", "maxItems", *_NUMBER_RULES, *_OBJECT_RULES}


class KeyedGrammar:
    """Writes the rules for one function's arguments. Each method returns Lark."""

    def __init__(self, writer: GrammarWriter, keyed: KeyedArguments, function: Json) -> None:
        self._writer, self._keyed = writer, keyed
        self._root = schema_of(function)
        self._parameters = Parameter.of_function(function)  # The parser tells a bare string by this same schema.
        self._separator = writer.literal(keyed.separator)
        self._quoted_value = cache(self._quoted_value_of)

    def members(self, listed: ListedParameters, depth: int = 0) -> str:
        """The keys of an object that lies `depth` deep in the arguments, each with its value."""
        writer, keyed, separator = self._writer, self._keyed, self._separator
        keys = keyed.in_order(listed.schemas)
        other = None
        if listed.others is not None:
            other_key = writer.lexeme(pattern(keyed.key) + "".join(f" & ~{quoted(key)}" for key in keys))
            other = self._member(other_key, self._value(None, listed.others, depth))
        others = writer.rule(f"({separator} {other})*") if other else '""'
        # Keys that the schema does not list come last, unless all keys are sorted. Then they may stand anywhere.
        between, last = (others, '""') if keyed.sorts_keys else ("", others)
        # From the last key back: `first` is the members from here on if none came before, and `later` if one did.
        first, later = '""', last
        for key in reversed(keys):
            member = self._member(quoted(key), self._value(key, listed.schemas[key], depth))
            members = f"{member} {between} {later}"
            is_optional = key not in listed.required
            first = writer.rule(members + (f" | {first}" if is_optional else ""))
            later = writer.rule(f"{separator} {members}" + (f" | {later}" if is_optional else ""))
        if other and keyed.sorts_keys:
            return writer.rule(f"{first} | {other} {others} {later}")
        return writer.rule(f"{first} | {other} {others}") if other and not listed.required else first

    def _member(self, key: str, value: str) -> str:
        writer, keyed = self._writer, self._keyed
        return writer.rule(f"{writer.literal(keyed.before_key)} {key} {writer.literal(keyed.after_key)} {value}")

    def _value(self, key: str | None, schema: Json, depth: int) -> str:
        """The value under a key, and the text after it. None stands for any key that is not listed."""
        writer, keyed = self._writer, self._keyed
        if keyed.closing and (parameter := self._parameters.member(key)).is_bare_string:
            after_closing = keyed.after_value.partition(keyed.closing)[2]
            return f"{self._bare_string(parameter)} {writer.literal(after_closing)}"
        value = self._quoted_value(json.dumps(schema), depth) if keyed.quote else self._json(schema)
        return f"{value} {writer.literal(keyed.after_value)}"

    def _json(self, schema: Json) -> str:
        """A value in JSON. Its schema takes the function's definitions along if it refers to any."""
        shared = ("x-guidance", "$defs", "definitions") if "$ref" in json.dumps(schema) else ("x-guidance",)
        from_root = {key: self._root[key] for key in shared if key in self._root}
        return self._writer.inner({"json_schema": from_root | schema})

    def _bare_string(self, parameter: Parameter) -> str:
        """A value between tags, up to and including the closing one."""
        keyed, spellings = self._keyed, []
        for choice in parameter.choices:
            if listed_values(choice) is not None:
                spellings += [quoted(keyed.spelled(member)) for member in typed_values_of(choice)]
                continue
            if "null" in types_of(choice):
                spellings.append('"null"')
            if "string" in types_of(choice):
                least = choice.get("minLength", 0)
                more = choice["maxLength"] - least if "maxLength" in choice else ""
                spellings.append(rf"/[^\n]{{{least}}}(?s:.{{0,{more}}})/")
        padding = f"{quoted(keyed.padding)}?" if keyed.padding else ""
        return self._writer.up_to(keyed.closing, f"{lacking(' | '.join(spellings), keyed.closing)} {padding}")

    def _quoted_value_of(self, schema_text: str, depth: int) -> str:
        """A value whose strings have the format's own quote. If its rules cannot be enforced so, the value is JSON."""
        schema = json.loads(schema_text)
        choices = Parameter(schema, self._root).choices
        if depth > _DEEPEST_QUOTED or not (choices and all(map(self._can_quote, choices))):
            return self._json(schema)
        spellings = [each for choice in choices for each in self._spellings(choice, depth)]
        return self._writer.rule(" | ".join(spellings))

    def _can_quote(self, choice: Json) -> bool:
        if (values := listed_values(choice)) is not None:
            is_flat = not any(isinstance(each, dict | list) or self._keyed.quote in str(each) for each in values)
            return is_flat and len(choice.keys() - {"type"}) == 1 and bool(typed_values_of(choice))
        if choice.keys() - _QUOTED_RULES or not isinstance(choice.get("items", {}), dict):
            return False
        listed = listed_by_key(choice)
        has_legal_keys = listed is not None and self._keyed.can_write(listed.schemas)
        has_whole_limits = all(
            type(choice.get(rule, 0)) is int for rule in ("minLength", "maxLength", "minItems", "maxItems")
        )
        return has_legal_keys and has_whole_limits and types_of(choice) <= {*_SCALARS, "string", "array", "object"}

    def _spellings(self, choice: Json, depth: int) -> list[str]:
        """The ways to write a value of one choice: one for each value that it lists, or else for each type."""
        writer, quote = self._writer, self._writer.literal(self._keyed.quote)
        if listed_values(choice) is not None:
            return [
                f"{quote} {quoted(each)} {quote}" if isinstance(each, str) else quoted(json.dumps(each))
                for each in typed_values_of(choice)
            ]
        types, spellings = types_of(choice), []
        if scalars := sorted(types & _SCALARS):
            number_rules = {key: rule for key, rule in choice.items() if key in _NUMBER_RULES}
            spellings.append(self._json({"type": scalars} | number_rules))
        if "string" in types:
            text = f"/(?s:.{{{choice.get('minLength', 0)},{choice.get('maxLength', '')}}})/"
            spellings.append(f"{quote} {writer.up_to(self._keyed.quote, lacking(text, self._keyed.quote))}")
        if "array" in types:
            spellings.append(f'"[" {self._items(choice, depth + 1)} "]"')
        if "object" in types and (listed := listed_by_key(choice)):
            spellings.append(f'"{{" {self.members(listed, depth + 1)} "}}"')
        return spellings

    def _items(self, choice: Json, depth: int) -> str:
        least, most = choice.get("minItems", 0), choice.get("maxItems")
        if most == 0:
            return ""
        item = self._quoted_value(json.dumps(choice.get("items", {})), depth)
        further = self._writer.rule(f"{self._separator} {item}")
        least_further = max(0, least - 1)
        most_further = "" if most is None else most - 1
        items = item if most == 1 else f"{item} {further}{{{least_further},{most_further}}}"
        return items if least else f"({items})?"
