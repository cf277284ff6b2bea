"""Names that vLLM's scripts import beside `LLM` and `SamplingParams`."""

import argparse
from typing import NotRequired, TypedDict

from runtime.api.flags import add_flags
from runtime.engine.config.options import EngineOptions


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class EngineArgs:
    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each engine option, so that `LLM(**vars(parser.parse_args()))` works."""
        add_flags(parser, EngineOptions)
        return parser
