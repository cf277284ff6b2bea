"""Turns prompts into sequences for an engine, and its tokens into outputs. `LLM` and `AsyncLLM` both drive one."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

from runtime.api.chat import ChatTemplate
from runtime.api.engines import start_engine
from runtime.api.request import PromptTokens, Request, Sample, hash64
from runtime.api.structured.compiler import Compiler
from runtime.api.structured.specs import spec_for
from runtime.api.tokenizer import Tokenizer
from runtime.api.tools.toolbox import toolbox_of
from runtime.engine.constraints import Constraint
from runtime.engine.observer import Tap
from runtime.engine.options import EngineOptions
from runtime.engine.params import CHAT_FLAGS, PROMPT_FIELDS, PROMPT_KINDS, SamplingParams, as_list, check_integer, shown
from runtime.engine.protocol import Engine, EngineStats
from runtime.engine.sequence import Sequence, Speculation
from runtime.engine.startup import config_for
from runtime.engine.trace import Trace
from runtime.errors import EngineError, check_not_forked, first_line
from runtime.executor.devices import first_device
from runtime.executor.processes import torchrun
from runtime.garbage import give_memory_back, no_collection
from runtime.kernels.cores import keep_forks_working
from runtime.model.config import ModelConfig
from runtime.model.mtp import describe_mtp
from runtime.model.updates import NewWeights, Updates

logger = logging.getLogger(__name__)

# Text, token ids, or a mapping with one of prompt, prompt_token_ids, and messages (with the other PROMPT_FIELDS).
Prompt = str | list[int] | Mapping[str, Any]
_NEEDS_TOKENIZER = {"stop": "stop strings", "bad_words": "bad_words", "structured_outputs": "structured outputs"}


class Frontend:
    """`prepare` may be called from any thread; the rest from one at a time."""

    def __init__(
        self,
        options: EngineOptions,
        trace: Trace | None = None,
        config: ModelConfig | None = None,
        tap: Tap | None = None,
    ) -> None:
        """`config` stands in for the one that the options name."""
        keep_forks_working()
        self.options, self.emulated = options, options.emulated
        self._updates = Updates()
        self.config = config = replace(config or config_for(options), updates_folder=str(self._updates.folder))
        self.tokenizer = tokenizer = Tokenizer.load(config)
        self.chat_template = self.template_of(None) if tokenizer else None
        self._compiler = Compiler(lambda: tokenizer)
        try:
            self.default_params = SamplingParams(**config.sampling_defaults)
        except ValueError as error:
            raise ValueError(f"the generation_config.json of {config.name} is unusable: {error}") from error
        tokenizer_eos = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        self.eos_tokens = sorted({*config.eos_token_ids, *tokenizer_eos})
        # In OpenAI's format a chat has no limit of its own.
        self.openai_chat_params = replace(self.default_params, max_tokens=config.sampling_defaults.get("max_tokens"))
        trace = trace or Trace()
        trace.title = "emulated" if self.emulated else None
        self._start_engine = partial(start_engine, options, config, tokenizer, trace, tap)
        self._engine: Engine | None = None
        self._engine_stats: list[EngineStats] = []  # one for each time that it has been awake
        self.is_asleep = True
        self.wake_up()
        self.requests: dict[str, Request] = {}
        self._samples: dict[Sequence, Sample] = {}
        self._aborted: list[Request] = []
        self._numbers, self._unseeded = itertools.count(), itertools.count()
        counted = "requests", "prompt_tokens", "cached_prompt_tokens", "generated_tokens", *Speculation().counts()
        self._counts = Counter(dict.fromkeys(counted, 0))
        self._first_arrival = self._last_token = 0.0
        self._failure = "the engine is closed"
        self._owner, self._drives_children = os.getpid(), options.has_children
        self._survives_a_fork = not options.has_children and first_device(options.device).type == "cpu"

    @property
    def engine(self) -> Engine:
        if self.is_asleep:
            raise ValueError("the engine is asleep; call wake_up first")
        if self._engine is None:
            raise EngineError(self._failure)
        if not self._survives_a_fork:
            check_not_forked(self._owner)
        return self._engine

    @property
    def busy(self) -> bool:
        return bool(self._samples or self._aborted)

    @property
    def kv_usage(self) -> float:
        engine = self._engine
        return engine.kv_usage if engine else 0.0

    @property
    def live_samples(self) -> int:
        return len(self._samples)

    def template_of(self, source: str | None) -> ChatTemplate:
        if not isinstance(source, str | None):
            raise ValueError(f"chat_template must be text, not {shown(source)}")
        return ChatTemplate(self.need_tokenizer("messages"), self.config.recurrent_layers > 0, source)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        request_id: str | None = None,
        indices: Iterable[int] | None = None,
        caller: Hashable = None,
        template: ChatTemplate | None = None,
    ) -> Request:
        """Checks and tokenises a request, and raises ValueError if it cannot run. It changes nothing."""
        params = self.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling parameters must be a SamplingParams, not {shown(params)}")
        params = params.clone()
        if request_id is not None and not isinstance(request_id, str):
            raise ValueError(f"request_id must be a string, not {shown(request_id)}")
        tokenised = self.tokenise(prompt, params.structured_outputs is not None, template)
        vocab = self.config.vocab_size
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            check_integer(f"each of {name}", max(getattr(params, name) or [0]), 0, vocab - 1)
        for name in ("logprobs", "prompt_logprobs"):
            check_integer(name, getattr(params, name) or 0, 0, vocab)
        for name, purpose in _NEEDS_TOKENIZER.items():
            if getattr(params, name):
                self.need_tokenizer(purpose)
        request_id = f"request-{next(self._numbers)}" if request_id is None else request_id
        max_len = self._max_len(len(tokenised.tokens), params.max_tokens)
        tokenised = tokenised._replace(tokens=self.checked_tokens(tokenised.tokens))
        constraint = self._constraint(params, tokenised)
        return Request(
            request_id,
            tokenised,
            params,
            max_len,
            self.eos_tokens,
            self.tokenizer,
            indices,
            caller,
            self.emulated,
            constraint,
            None if self.options.seed is None else hash64(self.options.seed, next(self._unseeded)),
        )

    def _constraint(self, params: SamplingParams, prompt: PromptTokens) -> Constraint | None:
        spec = spec_for(params, prompt.form, self.tokenizer, self.config.vocab_size, self.eos_tokens)
        if spec and self.emulated:
            raise ValueError("the tokens of an emulated card cannot follow a constraint")
        return self._compiler.constraint(spec) if spec else None

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{self.config.name} has no tokenizer, which {purpose} need; use token ids")
        return self.tokenizer

    def tokenise(self, prompt: Any, constrained: bool = False, template: ChatTemplate | None = None) -> PromptTokens:
        """`constrained` is whether the answer must have a given form."""
        if isinstance(prompt := as_list(prompt), str | list | tuple):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping):
            raise ValueError(f"a prompt must be text, token ids or a mapping, not {shown(prompt)}")
        for name in prompt.keys() - set(PROMPT_FIELDS):
            raise ValueError(f"a prompt has no field {shown(name)}")
        given = [name for name in PROMPT_KINDS if prompt.get(name) is not None]
        if len(given) != 1:
            raise ValueError(
                f"exactly one of {', '.join(PROMPT_KINDS)} is needed; found {' and '.join(given) or 'none'}"
            )
        if given == ["messages"]:
            self.need_tokenizer("messages")
            assert self.chat_template
            return (template or self.chat_template).apply(prompt, constrained)
        if name := next((name for name in (*CHAT_FLAGS, "separate_reasoning") if prompt.get(name)), None):
            raise ValueError(f"{name} needs messages")
        if toolbox_of(prompt):
            raise ValueError("tools need messages")
        value = as_list(prompt[given[0]])
        if given == ["prompt"]:
            if not isinstance(value, str):
                raise ValueError(f"prompt must be text, not {shown(value)}")
            return PromptTokens(value, self.need_tokenizer("text prompts").encode(value) if value else [])
        if not isinstance(value, list | tuple):
            raise ValueError(f"prompt_token_ids must be a list, not {shown(value)}")
        return PromptTokens(None, list(value))

    def checked_tokens(self, tokens: list[Any]) -> list[int]:
        last = self.config.vocab_size - 1
        return [
            token if type(token) is int and 0 <= token <= last else check_integer("a token id", token, 0, last)
            for token in tokens
        ]

    def _max_len(self, prompt_len: int, max_tokens: int | None) -> int:
        context, longest = self.config.context, self.capacity + 1  # the last token needs no KV
        if not prompt_len:
            raise ValueError("the prompt is empty")
        if prompt_len + (max_tokens != 0) > context:
            raise ValueError(
                f"the prompt has {prompt_len} tokens, and the context of {context} must also hold the output"
            )
        wanted = min(context, longest if max_tokens is None else prompt_len + max_tokens)
        wanted = max(wanted, prompt_len + 1)  # one is drawn even if none is wanted
        if wanted > longest:
            raise ValueError(
                f"the request needs KV for {wanted - 1} tokens and the whole cache holds {self.capacity}; "
                "lower max_tokens, or raise kv_cache_tokens (and in a pool, host_kv_gb)"
            )
        return wanted

    def submit(self, request: Request) -> None:
        if request.id in self.requests:
            raise ValueError(f"request id {request.id!r} is already in use")
        for sample in request.samples:
            self.engine.add(sample.sequence)
            self._samples[sample.sequence] = sample
        self.requests[request.id] = request
        self._first_arrival = self._first_arrival or time.monotonic()

    def step(self, even_if_idle: bool = False) -> list[Request]:
        """Runs one engine step, and returns the requests that have something new.

        An idle step lets the engine notice, and replace, a child that has failed.
        """
        changed, self._aborted = dict.fromkeys(self._aborted), []
        engine = self.engine
        try:
            with no_collection() if self._drives_children else nullcontext():
                advanced = engine.step() if self._samples or even_if_idle else []
        except BaseException as error:
            self._fail(error)
        now, failures = time.monotonic(), {}
        for sequence in advanced:
            sample, in_engine = self._samples[sequence], not sequence.finish_reason
            sample.catch_up()
            changed[sample.request] = None
            if sample.request.metrics.first_token_time is None:
                sample.request.metrics.first_token_time = now
            if not sequence.finish_reason:
                continue
            if in_engine:
                engine.remove(sequence)
            self._retire(sample, now)
            if sequence.finish_reason == "error":
                failures[sample.request] = str(sequence.stop_reason)
        for request, cause in failures.items():
            self._end(request, "error", cause)
        return list(changed)

    def _fail(self, error: BaseException) -> NoReturn:
        """The engine stopped halfway, so its state cannot be trusted."""
        self._failure = f"the engine failed: {first_line(error)}"
        self.close()
        if isinstance(error, Exception) and not isinstance(error, EngineError):
            raise EngineError(self._failure) from error
        raise error

    def abort(self, request: Request | None) -> None:
        """Ends a request where it is; the next step reports it. One that is not running is ignored."""
        if request and self.requests.get(request.id) is request:
            self._end(request, "abort")
            self._aborted.append(request)

    def _end(self, request: Request, reason: str, cause: str | None = None) -> None:
        for sample in request.samples:
            if not sample.sequence.finish_reason:
                sample.sequence.end(sample.tokens, reason, cause)
                if self._engine:
                    self._engine.remove(sample.sequence)
                self._retire(sample, time.monotonic())

    def _retire(self, sample: Sample, now: float) -> None:
        request = sample.request
        del self._samples[sample.sequence]
        request.count_finished(sample, now)
        self._last_token = now
        self._counts.update(sample.sequence.speculation.counts(), generated_tokens=sample.tokens)
        if not request.unfinished:
            del self.requests[request.id]
            cached = request.samples[0].sequence.cached_tokens or 0
            self._counts.update(requests=1, prompt_tokens=len(request.prompt_tokens), cached_prompt_tokens=cached)

    def stats(self) -> dict[str, Any]:
        elapsed = max(0.0, self._last_token - self._first_arrival)
        each_time = list(map(asdict, self._engine_stats))
        of_engine = {name: sum(each[name] for each in each_time) for name in each_time[0]}
        busy_seconds = of_engine.pop("busy_s")
        busy_share = min(1.0, busy_seconds / elapsed) if elapsed else 0.0
        stats = {**self._counts, "elapsed_s": elapsed, "busy_share": busy_share, **of_engine}
        return stats | {"emulated": True} if self.emulated else stats

    def _refuse_if_running(self, what: str) -> None:
        if self._samples:
            raise ValueError(f"{what} cannot run while requests are unfinished")

    def renew(self, changed: list[str]) -> None:
        """Empties the prefix cache, and puts any staged tensors in force."""
        engine = None if self.is_asleep else self.engine
        try:
            self._updates.commit(changed)
            if engine:
                engine.renew(changed)
        except BaseException as error:
            self._fail(error)

    def update_weights(self, source: NewWeights) -> None:
        self._refuse_if_running("update_weights")
        if self.emulated:
            raise ValueError("an emulated card has no weights to update")
        if self._engine is None and not self.is_asleep:
            raise EngineError(self._failure)
        mtp = describe_mtp(self.config, self.options.load_format) if self.options.drafts_with_mtp else None
        self.renew(self._updates.stage(source, self.config, mtp))

    def sleep(self) -> None:
        self._refuse_if_running("sleep")
        if self.options.spans_torchrun and torchrun.world():
            raise ValueError("an engine that spans torchrun's processes cannot sleep, since they end with it")
        if not self.is_asleep:
            self.engine.close()
            self._engine, self.is_asleep = None, True
            give_memory_back()

    def wake_up(self) -> None:
        """If that fails, as for lack of memory, it stays asleep."""
        if self.is_asleep:
            self._engine = engine = self._start_engine()
            self.is_asleep, self.capacity, self.concurrency, config = (
                False,
                engine.capacity,
                engine.concurrency,
                self.config,
            )
            self._engine_stats.append(engine.stats)
            logger.info("%s in %s, context %d; %s", config.name, config.precision, config.context, engine.description)

    def close(self) -> None:
        engine, self._engine, self.is_asleep = self._engine, None, False
        if engine and os.getpid() == self._owner:
            engine.close()
        self._updates.close()
