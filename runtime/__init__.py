"""Outrider: lossless LLM inference on one paged-KV core. `docs/python.md` names the public surface."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.api.async_llm import AsyncLLM
    from runtime.api.llm import LLM
    from runtime.api.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
    from runtime.api.vllm_names import EngineArgs, TextPrompt, TokensPrompt
    from runtime.errors import EngineError
    from runtime.model.sampling.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
_HOMES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "EngineArgs": "api.vllm_names",
    "TextPrompt": "api.vllm_names",
    "TokensPrompt": "api.vllm_names",
    "EngineError": "errors",
    "SamplingParams": "model.sampling.params",
    "StructuredOutputsParams": "model.sampling.params",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and worker processes do not pay for what they never call."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api.outputs')}"), name)
