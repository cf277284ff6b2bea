"""The blocking interface."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from runtime.api.frontend import Frontend
from runtime.api.intake import Prompt
from runtime.api.metrics import Metric
from runtime.api.outputs import RequestOutput
from runtime.api.text.chat import ChatTemplate
from runtime.checks import as_list, check_integer, shown
from runtime.engine.config.options import EngineOptions
from runtime.model.sampling.params import SamplingParams
from runtime.model.weight_updates.updates import NewWeights

Params = SamplingParams | Sequence[SamplingParams | None] | None
Priorities = int | Sequence[int] | None
ShowsProgress = bool | Callable[..., Any] | None
_WAKING_TAGS = frozenset(("weights", "kv_cache"))


def _as_prompts(prompts: Any) -> Sequence[Any]:
    """A list of prompts, from such a list or from one prompt. A list of integers is one prompt's token ids."""
    prompts = as_list(prompts)
    is_token_ids = isinstance(prompts, list | tuple) and prompts and isinstance(prompts[0], Integral)
    if is_token_ids or isinstance(prompts, str | Mapping):
        return [prompts]
    if not isinstance(prompts, Sequence):
        raise ValueError(f"prompts must be a prompt or a list of them, not {shown(prompts)}")
    return prompts


def _one_for_each(prompts: Sequence[Any], given: Any, what: str) -> Sequence[Any]:
    """A list that has a value for each prompt, from such a list or from one value for all."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise ValueError(f"{len(given)} {what} were given for {len(prompts)} prompts")
    return given


def _refuse_lora(lora_request: object) -> None:
    if lora_request is not None:
        raise ValueError("lora_request is not supported; the option lora merges one adapter as the model loads")


@contextmanager
def _progress(use_tqdm: ShowsProgress, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the progress bar, if there is one, by a number of finished requests."""
    if use_tqdm is None:
        use_tqdm = bool(sys.stderr and sys.stderr.isatty())
    if not use_tqdm:
        yield lambda finished: None
        return
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    with closing(make_bar(total=total, desc="Processed prompts")) as bar:
        yield bar.update


class LLM:
    """A model, ready to generate. Keywords are the engine options. Calls from several threads run one at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineOptions.from_keywords(model=model, **options))
        self._still_asleep: set[str] = set()  # the tags that `wake_up` has yet to be given
        self._lock = threading.RLock()  # Only one thread at a time may change the engine.

    @property
    def default_sampling_params(self) -> SamplingParams:
        """The parameters for a request that has none: generation_config.json over the usual defaults."""
        return self._frontend.intake.default_params.clone()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.default_sampling_params

    def get_tokenizer(self) -> Any:
        """Returns a copy of transformers' tokenizer, so that changing it does not change the engine's."""
        return self._tokenizer_copy

    @cached_property
    def _tokenizer_copy(self) -> Any:
        return copy.deepcopy(self._frontend.intake.need_tokenizer("calls of get_tokenizer").hf)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: ShowsProgress = None,
        lora_request: None = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Returns one result for each prompt, in order. If any prompt is unusable, none is run.

        `use_tqdm` shows a progress bar: by default, on a terminal. It may be a function that makes the bar.
        """
        _refuse_lora(lora_request)
        with self._lock:
            return self._run(_as_prompts(prompts), sampling_params, priority, use_tqdm, template=None)

    def _run(
        self,
        prompts: Sequence[Any],
        params: Params,
        priority: Priorities,
        use_tqdm: ShowsProgress,
        template: ChatTemplate | None,
    ) -> list[RequestOutput]:
        frontend = self._frontend
        frontend.check_usable()  # An engine that failed in the middle of a call is still busy.
        if frontend.busy:
            raise ValueError("generate cannot run while requests from add_request are unfinished")
        all_params = _one_for_each(prompts, params, "sampling parameters")
        priorities = _one_for_each(prompts, as_list(priority), "priorities")
        prepare = partial(frontend.intake.prepare, caller="generate", template=template)
        requests = [
            prepare(prompt, its_params, priority=its_priority)
            for prompt, its_params, its_priority in zip(prompts, all_params, priorities, strict=True)
        ]
        try:
            with _progress(use_tqdm, len(requests)) as advance:
                for request in requests:
                    frontend.submit(request)
                while frontend.busy:
                    if finished := sum(not request.unfinished for request in frontend.step()):
                        advance(finished)
        except KeyboardInterrupt as interrupt:  # It may have left a request half submitted, or half retired.
            frontend.fail(interrupt)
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
        cache_salt: str | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        use_tqdm: ShowsProgress = None,
        lora_request: None = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each in a list of them."""
        _refuse_lora(lora_request)
        if chat_template_content_format not in ("auto", "string"):
            raise ValueError("a message's content always reaches the template as a string")
        template = None if chat_template is None else self._frontend.intake.template_of(chat_template)
        several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        settings = {
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
            "add_generation_prompt": add_generation_prompt,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "separate_reasoning": separate_reasoning,
            "cache_salt": cache_salt,
        }
        conversations = messages if several else [messages]
        prompts = [{"messages": conversation, **settings} for conversation in conversations]
        with self._lock:
            return self._run(prompts, sampling_params, priority, use_tqdm, template)

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int | None = None,
    ) -> None:
        """Queues a request, for a host that calls `step` itself."""
        with self._lock:
            request = self._frontend.intake.prepare(prompt, sampling_params, request_id, priority=priority)
            self._frontend.submit(request)

    def step(self) -> list[RequestOutput]:
        """Makes some progress. Each update holds only what is new since the request's last one."""
        with self._lock:
            return [request.output(only_new=True) for request in self._frontend.step()]

    def abort(self, request_id: str) -> None:
        """The next `step` gives the request's last update. An unknown or finished id is ignored."""
        with self._lock:
            self._frontend.abort(self._frontend.requests.get(request_id))

    def has_unfinished_requests(self) -> bool:
        return self._frontend.busy

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache. As in vLLM, it returns False if unfinished requests are using the cache."""
        with self._lock:
            if self._frontend.live_samples:
                return False
            self._frontend.renew(changed=[])
            return True

    def update_weights(self, source: NewWeights) -> None:
        """Takes weights from a checkpoint's folder, a trainer's module, or some or all of its (name, tensor) pairs.

        The prefix cache is emptied. If any tensor is refused, none is changed.
        """
        with self._lock:
            self._frontend.check_idle("update_weights")
            self._frontend.update_weights(source)

    def sleep(self, level: int = 1) -> None:
        """Gives back the memory of the weights and the cache. At either of vLLM's levels, the weights come back."""
        with self._lock:
            check_integer("level", level, 1, 2)
            self._frontend.check_idle("sleep")
            self._frontend.sleep()
            self._still_asleep = set(_WAKING_TAGS)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Loads the model again; with vLLM's `tags`, only once both `weights` and `kv_cache` have been named."""
        with self._lock:
            if tags is not None and not _WAKING_TAGS.issuperset(tags):
                raise ValueError(f"tags must be a list of weights and kv_cache, not {shown(tags)}")
            self._still_asleep -= set(tags or _WAKING_TAGS)
            if not self._still_asleep:
                self._frontend.wake_up()

    def stats(self) -> dict[str, Any]:
        return self._frontend.stats()

    def get_metrics(self) -> list[Metric]:
        """The live figures. Any thread may ask for them, even while another generates."""
        return self._frontend.metrics()

    def close(self) -> None:
        """Frees the weights and the cache, and ends any worker processes."""
        with self._lock:
            self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
