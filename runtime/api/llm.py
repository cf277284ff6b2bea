"""The blocking interface."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from runtime.api.frontend import Frontend, Prompt
from runtime.api.outputs import RequestOutput
from runtime.engine.options import EngineOptions
from runtime.engine.params import SamplingParams, shown

Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """A model, ready to generate. Keywords are the engine options. Use it from one thread at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineOptions.from_keywords(model=model, **options))

    @property
    def default_sampling_params(self) -> SamplingParams:
        """What is used where none are given: the checkpoint's generation_config.json over the usual defaults."""
        return self._frontend.default_params

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is unusable, none is run."""
        frontend = self._frontend
        if frontend.busy:
            raise ValueError("generate cannot run while requests from add_request are unfinished")
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        if not isinstance(prompts, Sequence):
            raise ValueError(f"prompts must be a prompt or a list of them, not {shown(prompts)}")
        each = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"{len(each)} sampling parameters were given for {len(prompts)} prompts")
        requests = [
            frontend.prepare(prompt, params, caller="generate") for prompt, params in zip(prompts, each, strict=True)
        ]
        for request in requests:
            frontend.submit(request)
        while frontend.busy:
            frontend.step()
        return [request.output() for request in requests]

    def chat(
        self,
        messages: list[Any],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        separate_reasoning: bool | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each in a list of them."""
        several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        settings = {
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
            "add_generation_prompt": add_generation_prompt,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "separate_reasoning": separate_reasoning,
        }
        prompts = [{"messages": each, **settings} for each in (messages if several else [messages])]
        return self.generate(prompts, sampling_params)

    def add_request(self, request_id: str, prompt: Prompt, sampling_params: SamplingParams | None = None) -> None:
        """Queues a request, for a host that calls `step` itself."""
        self._frontend.submit(self._frontend.prepare(prompt, sampling_params, request_id))

    def step(self) -> list[RequestOutput]:
        """Makes some progress. Each update holds only what is new since the request's last one."""
        return [request.output(only_new=True) for request in self._frontend.step()]

    def abort(self, request_id: str) -> None:
        """The next `step` gives the request's last update. An unknown or finished id is ignored."""
        self._frontend.abort(self._frontend.requests.get(request_id))

    def has_unfinished_requests(self) -> bool:
        return self._frontend.busy

    def stats(self) -> dict[str, Any]:
        return self._frontend.stats()

    def close(self) -> None:
        """Frees the weights and the cache, and ends any worker processes."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
