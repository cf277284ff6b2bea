"""Has the engine answer prompts, and keeps on disk what the adapter learns from. Memory holds one file at a time."""

import itertools
import random
import time
from collections import abc
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from runtime.api.frontend import Frontend
from runtime.api.intake import Prompt
from runtime.api.request import Request
from runtime.engine.scheduling.scheduler import Work
from runtime.model.config import ModelConfig
from runtime.model.sampling.params import SamplingParams
from runtime.sequences.sequence import Sequence
from runtime.training.prompts import Material, PromptWriter

TEACHER_TOKENS = 16  # The target's distribution at each position is kept as this many of its likeliest tokens.
_MOST_REFUSED = 1000
_MOST_SUBMITTED_A_STEP = 8
_FILE_ANSWERS, _FILE_POSITIONS = 64, 2**16  # A file ends when it reaches either limit.


class Answer(NamedTuple):
    hidden: Tensor  # [prompt + answer - 1, hidden_size] the first stage's output
    top_tokens: Tensor  # [answer, TEACHER_TOKENS], for the last rows of `hidden`
    top_logprobs: Tensor  # [answer, TEACHER_TOKENS]
    ended: Tensor  # [] whether the model ended the answer, and not a token limit

    @property
    def length(self) -> int:
        """The number of tokens in the answer."""
        return len(self.top_tokens)

    @property
    def first_row(self) -> int:
        """The row of `hidden` that predicts the answer's first token, which is that of the prompt's last token."""
        return len(self.hidden) - self.length


def answer_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("answers-*.safetensors"))


def _write_answers(answers: list[Answer], path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    for index, answer in enumerate(answers):
        tensors |= {f"{index}.{name}": value for name, value in answer._asdict().items()}
    save_file(tensors, path)


def read_answers(paths: Iterable[Path]) -> list[Answer]:
    answers = []
    for path in paths:
        tensors = load_file(path)
        for index in range(len(tensors) // len(Answer._fields)):
            answers.append(Answer(*(tensors[f"{index}.{name}"] for name in Answer._fields)))
    return answers


class Recorder:
    """Keeps each sequence's hidden states at the exit layer while it is generated, so no second pass is needed."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.recordings: dict[Sequence, Tensor] = {}

    def start(self, sequence: Sequence) -> None:
        self.recordings[sequence] = torch.empty(sequence.max_len, self._config.hidden_size, dtype=self._config.dtype)

    def receive(self, work: abc.Sequence[Work], tapped: bytes) -> None:
        stream = torch.frombuffer(bytearray(tapped), dtype=self._config.dtype).view(-1, self._config.hidden_size)
        rows_of_each = stream.split([len(item.chunk.tokens) for item in work])
        for (sequence, _, chunk), rows in zip(work, rows_of_each, strict=True):
            if (recording := self.recordings.get(sequence)) is not None:
                recording[chunk.start : chunk.end] = rows


class Collector:
    def __init__(
        self, frontend: Frontend, recorder: Recorder, writer: PromptWriter, max_tokens: int, rng: random.Random
    ) -> None:
        capacity = frontend.intake.capacity
        if min(max_tokens, frontend.config.context - 1) > capacity:
            raise ValueError(f"--max-tokens {max_tokens} is more than the KV cache holds: {capacity} tokens")
        self._frontend = frontend
        self._recorder = recorder
        self._writer = writer
        self._max_tokens = max_tokens
        self._rng = rng
        self._materials: dict[Sequence, Material] = {}
        self._refused_in_a_row = 0
        self.refusals: list[str] = []  # the cause for each prompt that could not run

    def _params(self, **fields: Any) -> SamplingParams:
        return SamplingParams(seed=self._rng.getrandbits(63), **fields)

    def submit_next(self) -> None:
        """Submits the writer's next prompt or material, unless the engine refuses it."""
        frontend = self._frontend
        work = self._writer.next()
        if isinstance(work, Material):
            prompt: Prompt = {"prompt_token_ids": work.tokens}
            params = self._params(min_p=0.02, max_tokens=work.max_tokens)
        else:
            top = min(TEACHER_TOKENS, frontend.config.vocab_size)
            temperature = self._rng.choice((0.0, 0.0, 0.6))
            prompt = work
            params = self._params(temperature=temperature, max_tokens=self._max_tokens, logprobs=top)
        try:
            request = frontend.intake.prepare(prompt, params, caller=self)
        except ValueError as error:  # A few prompts may be longer than the training context.
            self.refusals.append(str(error))
            self._refused_in_a_row += 1
            if self._refused_in_a_row == _MOST_REFUSED:
                raise ValueError(f"{_MOST_REFUSED} training prompts in a row were refused: {error}") from error
            return
        sequence = request.samples[0].sequence
        if isinstance(work, Material):
            self._materials[sequence] = work
        else:
            self._refused_in_a_row = 0
            self._recorder.start(sequence)
        frontend.submit(request)

    def _finished(self, request: Request) -> Answer | None:
        """A finished request's answer. There is none if it wrote material, or was aborted before its first token."""
        sample = request.samples[0]
        sequence = sample.sequence
        if sequence.finish_reason == "error":
            raise ValueError(f"the model cannot answer: {sequence.stop_reason}")
        if material := self._materials.pop(sequence, None):
            self._writer.wrote(material, sample.output(only_new=False).text)
            return None
        recording = self._recorder.recordings.pop(sequence)
        if not sequence.scores:
            return None
        top_tokens = torch.tensor([score.top_tokens for score in sequence.scores], dtype=torch.int32)
        top_logprobs = torch.tensor([score.top_logprobs for score in sequence.scores], dtype=torch.float16)
        ended = torch.tensor(sequence.finish_reason == "stop")
        return Answer(recording[: sequence.committed - 1], top_tokens, top_logprobs, ended)

    def step(self) -> list[Answer]:
        """Runs one step of the engine, and returns the answers that it finished."""
        finished = (self._finished(request) for request in self._frontend.step() if not request.unfinished)
        return [answer for answer in finished if answer]

    def collect(self, folder: Path, deadline: float, most_bytes: int, progress: Callable[[int], None]) -> None:
        """Adds files until the deadline. `progress` gets each file's answer tokens once it is safe on disk."""
        frontend = self._frontend
        answers: list[Answer] = []
        numbers = itertools.count(len(answer_files(folder)))
        stored = sum(path.stat().st_size for path in answer_files(folder))

        def store() -> None:
            nonlocal stored
            path = folder / f"answers-{next(numbers):06}.safetensors"
            _write_answers(answers, path)
            stored += path.stat().st_size
            progress(sum(answer.length for answer in answers))
            answers.clear()

        while (is_collecting := time.monotonic() <= deadline and stored <= most_bytes) or frontend.busy:
            if is_collecting:
                for _ in range(min(_MOST_SUBMITTED_A_STEP, frontend.concurrency - frontend.live_samples)):
                    self.submit_next()
            else:
                for request in list(frontend.requests.values()):
                    frontend.abort(request)
            answers += self.step()
            positions = sum(len(each.hidden) for each in answers)
            if len(answers) >= _FILE_ANSWERS or positions >= _FILE_POSITIONS:
                store()
        if answers:
            store()
