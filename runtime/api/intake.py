"""Checks and tokenises what a caller asks for, and makes a `Request` of it. Any thread may call it."""

import itertools
import secrets
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from runtime.api.request import PromptTokens, Request, hash64
from runtime.api.text.chat import ChatTemplate
from runtime.api.text.media import refuse_media
from runtime.api.text.reasoning_effort import check_effort, variables_for
from runtime.api.text.structured.compiler import Compiler
from runtime.api.text.structured.specs import spec_for
from runtime.api.text.tokenizer import Tokenizer
from runtime.api.text.tools.toolset import toolset_of
from runtime.checks import as_list, check_integer, check_number, shown
from runtime.engine.config.groups import ModelOptions
from runtime.engine.config.target import default_params_of
from runtime.errors import ContextLengthError
from runtime.executor.spec import Emulation
from runtime.model.config import ModelConfig
from runtime.model.sampling.params import (
    CHAT_FLAGS,
    PROMPT_FIELDS,
    PROMPT_KINDS,
    SCHEDULING_FIELDS,
    SamplingParams,
    check_token_ids,
    uses_of_tokenizer,
)
from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.block_pool import salt_hash
from runtime.sequences.constraints import Constraint
from runtime.sequences.sequence import LEAST_PRIORITY, Sequence

# A prompt is text, token ids, or a mapping of PROMPT_FIELDS that has one of PROMPT_KINDS.
Prompt = str | list[int] | Mapping[str, Any]
_LONGEST_DEADLINE = 1e9  # seconds
_KNOWN_FIELDS = {*PROMPT_FIELDS, *SCHEDULING_FIELDS, "reasoning_effort"}
_NEEDS_MESSAGES = (*CHAT_FLAGS, "separate_reasoning", "reasoning_effort")


def _field_of(prompt: Prompt, name: str) -> Any:
    return prompt.get(name) if isinstance(prompt, Mapping) else None


def _priority_of(prompt: Prompt, given: int | None) -> int:
    """The priority that was `given` beside the prompt, or else the prompt's own."""
    priority = _field_of(prompt, "priority") if given is None else given
    return 0 if priority is None else check_integer("priority", priority, LEAST_PRIORITY, -LEAST_PRIORITY)


def _deadline_of(prompt: Prompt) -> float | None:
    """The seconds that the request may take. More than 30 years is refused, since it is most likely a date."""
    if (deadline := _field_of(prompt, "deadline")) is None:
        return None
    return check_number("deadline, in seconds from now,", deadline, 1e-9, _LONGEST_DEADLINE)


def _salt_of(prompt: Prompt) -> bytes:
    """Hashes a prompt's `cache_salt`. An empty one is refused, since it is most likely an unset variable."""
    cache_salt = _field_of(prompt, "cache_salt")
    if cache_salt is None:
        return b""
    if not isinstance(cache_salt, str) or not cache_salt:
        raise ValueError("cache_salt must be text that is not empty")  # The value is a secret, so it is not shown.
    return salt_hash(cache_salt)


def _apply_template(template: ChatTemplate, prompt: Mapping[str, Any], constrained: bool) -> PromptTokens:
    """Renders a conversation. OpenAI's `reasoning_effort` reaches the template by name, or as a switch."""
    effort = prompt.get("reasoning_effort")
    own_variables = prompt.get("chat_template_kwargs") or {}
    if effort is None or not isinstance(own_variables, dict):
        return template.apply(prompt, constrained)
    offered = variables_for(check_effort("reasoning_effort", effort))
    variables = {name: value for name, value in offered.items() if template.reads(name)}
    tokenised = template.apply({**prompt, "chat_template_kwargs": variables | own_variables}, constrained)
    model_reasons = tokenised.form.reasoning is not None
    if not variables and (model_reasons or effort != "none"):
        raise ValueError(f"reasoning_effort {effort!r} cannot be honoured: the chat template has no such setting")
    if tokenised.form.channels and effort == "none":
        raise ValueError(
            "reasoning_effort 'none' cannot be honoured: this model always reasons, and 'low' is the least"
        )
    return tokenised


class InputProcessor:
    def __init__(self, config: ModelConfig, options: ModelOptions, emulation: Emulation | None) -> None:
        self._config = config
        self._seed = options.seed
        self._processed_logprobs = options.logprobs_mode == "processed_logprobs"
        self._emulation = emulation
        self.tokenizer = tokenizer = Tokenizer.load(config)
        self.chat_template = self.template_of(None) if tokenizer else None
        self._compiler = Compiler(lambda: tokenizer)
        self.default_params = default_params_of(config)
        # In OpenAI's format, a chat has no default limit on its tokens.
        self.openai_chat_params = replace(self.default_params, max_tokens=config.sampling_defaults.get("max_tokens"))
        tokenizer_eos = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        turn_ends = self.chat_template.end_tokens if self.chat_template else []
        self.eos_tokens = sorted({*config.eos_token_ids, *tokenizer_eos, *turn_ends})
        self.capacity = 0  # the engine's KV capacity in tokens, once it has started
        self._request_numbers = itertools.count()  # These name the requests that come with no id.
        self._seed_numbers = itertools.count()  # These give each request its own seed from the engine's.

    def template_of(self, source: str | None) -> ChatTemplate:
        """Compiles a chat template, by default the tokenizer's. It raises if the model has no tokenizer."""
        if not isinstance(source, str | None):
            raise ValueError(f"chat_template must be text, not {shown(source)}")
        return ChatTemplate(self.need_tokenizer("messages"), self._config.recurrent_layers > 0, source)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        request_id: str | None = None,
        indices: Iterable[int] | None = None,
        caller: Hashable = None,
        template: ChatTemplate | None = None,
        priority: int | None = None,
    ) -> Request:
        """Checks and tokenises a request, and raises ValueError if it cannot run. The engine is not touched.

        `indices` picks some of the `n` samples; each is the same whichever others run.
        Requests with the same `caller` share one fair part of the engine. By default each has its own.
        """
        params = self.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling parameters must be a SamplingParams, not {shown(params)}")
        params = params.clone()
        if request_id is not None and not isinstance(request_id, str):
            raise ValueError(f"request_id must be a string, not {shown(request_id)}")
        priority = _priority_of(prompt, priority)
        deadline = _deadline_of(prompt)
        tokenised = self.tokenise(prompt, params.structured_outputs is not None, template)
        check_token_ids(params, self._config.vocab_size)
        for purpose in uses_of_tokenizer(params):
            self.need_tokenizer(purpose)
        request_id = f"request-{next(self._request_numbers)}" if request_id is None else request_id
        max_len = self._max_len(len(tokenised.tokens), params.max_tokens)
        tokenised = tokenised._replace(tokens=self.checked_tokens(tokenised.tokens))
        salt = _salt_of(prompt)
        sequences = self._sequences(tokenised, params, max_len, range(params.n) if indices is None else indices)
        caller = object() if caller is None else caller
        for sequence in sequences.values():
            sequence.caller = caller
            sequence.salt = salt
            sequence.priority = priority
        request = Request(request_id, tokenised, params, sequences, self.tokenizer, self._emulation)
        if deadline is not None:
            request.deadline = request.metrics.arrival_time + deadline
        return request

    def _sequences(
        self, prompt: PromptTokens, params: SamplingParams, max_len: int, indices: Iterable[int]
    ) -> dict[int, Sequence]:
        """Makes a sequence for each of the samples `indices`, with its own noise and its own copy of the constraint."""
        constraint = self._constraint(params, prompt)
        has_grammar = bool(constraint and constraint.spec.grammar)  # A grammar decides when an EOS may come.
        eos_tokens = self.eos_tokens if has_grammar or not params.ignore_eos else ()
        stop_tokens = frozenset(params.stop_token_ids or ())
        endings = stop_tokens.difference(self.eos_tokens) if has_grammar else stop_tokens.union(self.eos_tokens)
        rule = SamplingRule.from_params(params, len(prompt.tokens), endings)
        rule = rule._replace(processed_logprobs=self._processed_logprobs)
        default_seed = secrets.randbits(64) if self._seed is None else hash64(self._seed, next(self._seed_numbers))
        seed = default_seed if params.seed is None else params.seed
        sequences: dict[int, Sequence] = {}
        for index in indices:
            prompt_logprobs = None if sequences else params.prompt_logprobs  # One sample scores the prompt for all.
            own_rule = rule._replace(noise_seed=hash64(seed, index), prompt_logprobs=prompt_logprobs)
            sequence = Sequence(prompt.tokens, max_len, own_rule, eos_tokens, stop_tokens)
            sequence.constraint = constraint.fresh() if constraint else None
            sequence.preamble = prompt.preamble
            sequences[index] = sequence
        return sequences

    def _constraint(self, params: SamplingParams, prompt: PromptTokens) -> Constraint | None:
        form = prompt.form
        if self._emulation and not form.may_call:
            form = form._replace(toolset=None)  # An emulated card's tokens mean nothing, so they need no ban on calls.
        spec = spec_for(params, form, self.tokenizer, self._config.vocab_size, self.eos_tokens)
        if spec and self._emulation:
            raise ValueError("the tokens of an emulated card cannot follow a constraint")
        return self._compiler.constraint(spec) if spec else None

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        """Returns the tokenizer, or refuses the `purpose`, which is a plural such as "text prompts"."""
        if self.tokenizer is None:
            raise ValueError(f"{self._config.name} has no tokenizer, which {purpose} need; use token ids")
        return self.tokenizer

    def tokenise(self, prompt: Any, constrained: bool = False, template: ChatTemplate | None = None) -> PromptTokens:
        """Checks a prompt's fields and tokenises it. `constrained` is whether the answer must have a given form."""
        prompt = as_list(prompt)
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif isinstance(prompt, list | tuple):
            prompt = {"prompt_token_ids": prompt}
        if not isinstance(prompt, Mapping):
            raise ValueError(f"a prompt must be text, token ids or a mapping, not {shown(prompt)}")
        refuse_media(prompt, "the prompt")
        if unknown := prompt.keys() - _KNOWN_FIELDS:
            raise ValueError(f"a prompt has no field {shown(unknown.pop())}")
        given = [name for name in PROMPT_KINDS if prompt.get(name) is not None]
        if len(given) != 1:
            raise ValueError(
                f"exactly one of {', '.join(PROMPT_KINDS)} is needed; found {' and '.join(given) or 'none'}"
            )
        if given == ["messages"]:
            return _apply_template(template or self.chat_template or self.template_of(None), prompt, constrained)
        if name := next((name for name in _NEEDS_MESSAGES if prompt.get(name)), None):
            raise ValueError(f"{name} needs messages")
        if toolset_of(prompt):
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
        """Checks that each id is in the vocabulary. A plain int skips the call, since a prompt may have very many."""
        last = self._config.vocab_size - 1
        return [
            token if type(token) is int and 0 <= token <= last else check_integer("a token id", token, 0, last)
            for token in tokens
        ]

    def _max_len(self, prompt_len: int, max_tokens: int | None) -> int:
        """The most tokens that a sequence may reach, its prompt included. It refuses one that cannot fit."""
        context = self._config.context
        longest = self.capacity + 1  # The last token needs no KV.
        if not prompt_len:
            raise ValueError("the prompt is empty")
        least_output = 0 if max_tokens == 0 else 1
        if prompt_len + least_output > context:
            raise ContextLengthError(
                f"the prompt has {prompt_len} tokens, and the context of {context} must also hold the output"
            )
        wanted = min(context, longest if max_tokens is None else prompt_len + max_tokens)
        wanted = max(wanted, prompt_len + 1)  # One token is sampled even if none is wanted.
        if wanted > longest:
            raise ContextLengthError(
                f"the request needs KV for {wanted - 1} tokens and the whole cache holds {self.capacity}; "
                "lower max_tokens, or raise kv_cache_tokens (and in a pool, host_kv_gb)"
            )
        return wanted
