"""A request's `tools`, `tool_choice` and `parallel_tool_calls`, in OpenAI's shapes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime.api.text.json_values import Json, check_nesting
from runtime.checks import check_flag, check_list, shown
from runtime.model.sampling.params import check_schema

MAX_TOOLS = 512
_NAME = re.compile(r'[^"\\<>\[\]{}\x00-\x1f]{1,128}')  # Every syntax can hold such a name unescaped.


class Toolset(NamedTuple):
    definitions: list[Json]  # The tools as they were given, for the prompt.
    functions: dict[str, Json]  # The functions that may be called, by name. Under tool_choice "none" there are none.
    required: bool
    parallel: bool

    @property
    def offered(self) -> list[Json]:
        """Every function that the prompt shows."""
        return [tool["function"] for tool in self.definitions]

    @property
    def constrains_calls(self) -> bool:
        """Whether a call's arguments must follow their schema."""
        return self.required or any(function.get("strict") for function in self.offered)


def function_of(tool: Any, where: str) -> Json:
    is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
    function = tool.get("function") if is_function else None
    if not isinstance(function, dict):
        raise ValueError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}, not {shown(tool)}')
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise ValueError(f"{where} needs a name of 1 to 128 characters, with no quotes or brackets, not {shown(name)}")
    return function


def _offered(tools: tuple[Any, ...]) -> dict[str, Json]:
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = function_of(tool, f"tools[{index}]")
        if function["name"] in functions:
            raise ValueError(f"two tools are named {shown(function['name'])}")
        if function.get("parameters") is not None:
            check_schema(f"the parameters of tools[{index}]", function["parameters"])
        functions[function["name"]] = function
    return functions


def _chosen(choices: Any, offered: dict[str, Json]) -> dict[str, Json]:
    names = [function_of(each, "tool_choice")["name"] for each in check_list("tool_choice", choices, MAX_TOOLS)]
    if unknown := set(names) - offered.keys():
        raise ValueError(f"tool_choice names {shown(min(unknown))}, which is not among the tools")
    return {name: offered[name] for name in names}


def toolset_of(prompt: Mapping[str, Any]) -> Toolset | None:
    """The prompt's checked tools and tool choice, or None if it has no tools."""
    tools = check_list("tools", prompt.get("tools"), MAX_TOOLS)
    check_nesting(list(tools))
    functions = _offered(tools)
    choice = "auto" if prompt.get("tool_choice") is None else prompt["tool_choice"]
    parallel = prompt.get("parallel_tool_calls")
    parallel = parallel is None or check_flag("parallel_tool_calls", parallel)
    match choice:
        case "none" | "auto" | "required":
            mode = choice
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
            functions = _chosen(allowed, functions)
        case {"function": _}:
            functions = _chosen([choice], functions)
            mode = "required"
            parallel = False
        case _:
            raise ValueError(
                f"tool_choice must be none, auto, required, a function or allowed_tools, not {shown(choice)}"
            )
    if mode == "required" and not functions:
        raise ValueError("tool_choice requires a call, and there are no tools")
    if not tools:
        return None
    return Toolset(list(tools), {} if mode == "none" else functions, required=mode == "required", parallel=parallel)
