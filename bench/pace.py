"""Steady decoding in real time, for the benchmarks that run on emulated cards."""

import atexit
import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.common import is_bundled, model_path, random_prompts
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.garbage import collect_garbage_rarely


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@functools.cache
def with_tokenizer(shape: str) -> str:
    """A bundled shape with a vocabulary of made-up words, so that the host's work includes its text."""
    if not is_bundled(shape):
        return shape
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = Path(shutil.copytree(model_path(shape), _scratch() / shape))
    words = ("Ġ" + "".join(letters) for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=4))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return str(folder)


class Pace(NamedTuple):
    seconds: float
    tokens: int
    rounds: int
    busy_seconds: float
    context: float  # the requests' mean length

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def busy_share(self) -> float:
        return self.busy_seconds / self.seconds


def _so_far(frontend: Frontend, requests: Sequence[Request]) -> Pace:
    sequences = [request.samples[0].sequence for request in requests]
    tokens = sum(each.committed for each in sequences)
    rounds = sum(each.speculation.rounds for each in sequences)
    return Pace(frontend.now(), tokens, rounds, frontend.engine.stats.busy_s / frontend.slowdown, 0)


def steady(frontend: Frontend, prompts: Sequence[Any], params: SamplingParams, seconds: float) -> Pace:
    """Measures streaming requests, from when all have decoded a token until the first ends or `seconds` pass."""
    requests = [frontend.intake.prepare(prompt, params, caller="bench") for prompt in prompts]
    collect_garbage_rarely()  # as the commands do
    for request in requests:
        frontend.submit(request)

    def step() -> bool:
        changed = frontend.step()
        for request in changed:
            request.output(only_new=True)
        return bool(changed)

    while not all(request.samples[0].tokens > 1 for request in requests):
        step()
    before = _so_far(frontend, requests)
    while not step() or (frontend.live_samples == len(requests) and frontend.now() < before.seconds + seconds):
        if not frontend.busy:
            break
    after = _so_far(frontend, requests)
    for request in requests:
        frontend.abort(request)
    frontend.step()
    pace = Pace(*(late - early for early, late in zip(before, after, strict=True)))  # type: ignore[arg-type]
    return pace._replace(context=(before.tokens + after.tokens) / 2 / len(requests))


def median_pace(
    frontend: Frontend, requests: int, prompt_tokens: int, params: SamplingParams, seconds: float, repeats: int
) -> tuple[Pace, str]:
    """The run with the median rate, and the range of the rates."""
    paces = (
        steady(frontend, random_prompts(requests, prompt_tokens, seed), params, seconds) for seed in range(repeats)
    )
    ranked = sorted(paces, key=lambda pace: pace.tokens_per_second)
    return ranked[len(ranked) // 2], f"{ranked[0].tokens_per_second:,.0f} to {ranked[-1].tokens_per_second:,.0f}"
