"""What the commands share: flags made from the option dataclasses, logging, and exit statuses."""

import argparse
import json
import logging
import signal
import sys
import types
import typing
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from typing import Any, NoReturn

from runtime.errors import EngineError
from runtime.garbage import collect_garbage_rarely

_UNIONS = types.UnionType, typing.Union


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        program = sys.argv[0] if sys.argv[0].startswith("outrider ") else f"python -m {module}"
        super().__init__(program, "%(prog)s [MODEL] [options]", description, allow_abbrev=False)

    def parse_command(self) -> argparse.Namespace:
        """Parses the command line, in which the model may be the first argument, without its flag."""
        words = sys.argv[1:]
        if not words or words[0].startswith("-"):
            return self.parse_args(words)
        if any(word.partition("=")[0] == "--model" for word in words):
            self.error(f"the model is given twice: as {words[0]}, and with --model")
        return self.parse_args(["--model", *words])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def _auto_or(number: type) -> Callable[[str], Any]:
    def number_or_auto(text: str) -> Any:  # argparse shows this name when it refuses a value.
        return text if text == "auto" else number(text)

    return number_or_auto


def _count_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(**json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}") from None


def _heading_of(options: type, name: str) -> str | None:
    """The title of the group of options that declares this one, if `options` is made of groups."""
    return next((group.__doc__ for group in options.__bases__ if name in vars(group)), None)


def _parsing_of(option: Field[Any]) -> dict[str, Any]:
    """The keywords of `add_argument` that turn a flag's text into the option's type."""
    kinds = typing.get_args(option.type) if typing.get_origin(option.type) in _UNIONS else (option.type,)
    item_kinds = [typing.get_args(kind)[0] for kind in kinds if typing.get_origin(kind)]
    if kinds == (bool,):
        return {"action": argparse.BooleanOptionalAction}
    if option.metadata.get("json"):
        return {"type": _json_object, "metavar": "JSON"}
    if item_kinds:
        return {"type": item_kinds[0], "action": "extend", "nargs": "+"}
    if str in kinds[1:]:
        return {"type": _auto_or(typing.cast(type, kinds[0]))}
    if option.name == "max_tokens":
        return {"type": _count_or_none}
    return {"type": kinds[0], "choices": option.metadata.get("choices")}


def add_flags(
    parser: argparse.ArgumentParser, options: type, title: str | None = None, only: Collection[str] | None = None
) -> None:
    """Adds a flag for each field. A flag that is not given stays out of the namespace, so other defaults apply.

    With a `title`, the help lists the flags under headings, and `--model` is required. A host program's parser gets no
    title, since it may have a default model.
    """
    sections: dict[str, Any] = {}  # argparse's groups, by their headings
    for option in fields(options):
        if only is not None and option.name not in only:
            continue
        section = parser
        if title:
            heading = _heading_of(options, option.name) or title
            if heading not in sections:
                sections[heading] = parser.add_argument_group(heading)
            section = sections[heading]
        shown_default = "" if option.default in (None, ()) else f" (default: {option.default})"
        section.add_argument(
            f"--{option.name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            required=option.name == "model" and title is not None,
            help=option.metadata["help"] + shown_default,
            **_parsing_of(option),
        )


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat", action="store_true", help="send plain prompts through the chat template")
    parser.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the chat template"
    )


def given(arguments: argparse.Namespace, options: type, only: Collection[str] | None = None) -> dict[str, Any]:
    """The values of the options whose flags were on the command line."""
    names = (option.name for option in fields(options) if only is None or option.name in only)
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def printable(text: str) -> str:
    """Escapes line breaks and control characters, so that a user's text in a message cannot forge another line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def _terminate(number: int, frame: object) -> NoReturn:
    raise Terminated


def run_command(command: Callable[[], int]) -> NoReturn:
    """Runs a command's body, and turns its failures into one line and an exit status."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("runtime").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _terminate)
    collect_garbage_rarely()  # At the usual rate, collections would take a seventh of the start.
    try:
        sys.exit(command())
    except (KeyboardInterrupt, ValueError, EngineError, OSError, MemoryError) as error:
        if isinstance(error, KeyboardInterrupt):
            message = "interrupted"
            status = 128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
        else:
            message = f"error: {str(error) or 'out of memory'}"
            status = 2 if isinstance(error, ValueError) else 1
        print(printable("; ".join([message, *getattr(error, "__notes__", [])])), file=sys.stderr)
        sys.exit(status)
