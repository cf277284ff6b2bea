"""A whole training run: collect answers, distil the adapter, train the length predictor, within a time budget.

Work in progress lives in a folder inside the output, so that the same command goes on after a kill.
"""

import fcntl
import itertools
import json
import logging
import math
import os
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from runtime.api.frontend import Frontend
from runtime.api.intake import Prompt
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.engine.recorder import Tap
from runtime.executor.devices import first_device, listed_devices
from runtime.executor.memory import GB, device_bytes
from runtime.executor.processes import torchrun
from runtime.model.chunk import LENGTH_THRESHOLDS
from runtime.model.loading.fingerprint import fingerprint
from runtime.model.loading.lora import open_weights
from runtime.pipeline.adapter import CONFIG_FILE, WEIGHTS_FILE, AdapterConfig
from runtime.pipeline.splitting import exit_layer_for, exit_layer_of_version_1
from runtime.training import distil, lengths
from runtime.training.data import Answer, Collector, Recorder, answer_files, read_answers
from runtime.training.prompts import PromptWriter
from runtime.training.state import DEFAULT_MAX_TOKENS, TrainingState, write_atomically
from runtime.training.student import Student, initial_weights

logger = logging.getLogger(__name__)

# When each phase ends, as a share of the budget. Generating a token costs far more than training on it.
_COLLECTED, _LAYER_CHOSEN, _DISTILLED, _PREDICTOR_TRAINED = 0.70, 0.73, 0.94, 0.98
_PROMPT_TOKENS = 768  # The context has this many positions for a prompt, beside those for an answer.
_SAVE_EVERY_SECONDS = 30
_MOST_WEIGHT_SHARE = 0.8  # A model runs on one device if its weights take at most this share of the memory.
_MOST_LAYERS_TRIED = 16
_TRIAL_BATCH_TOKENS = 384
_MOST_TRIAL_BATCHES = 64


class Recipe(NamedTuple):
    stages: int
    minutes: float
    seed: int
    max_tokens: int  # the longest answer
    chat_template_kwargs: dict[str, Any] | None


def stages_to_collect_on(options: EngineOptions, stages: int) -> int:
    """The pipeline stages that answer the prompts, if no number is asked for.

    They fill torchrun's processes or a list of devices. Otherwise there is one if the model fits, or else `stages`.
    """
    if here := torchrun.world():
        return max(1, here.size // options.tensor_parallel_size)
    if (listed := len(listed_devices(options.device))) > 1:
        return max(1, listed // options.tensor_parallel_size)
    room = device_bytes(first_device(options.device), options.gpu_memory_utilization) * options.tensor_parallel_size
    return 1 if config_for(options).weight_bytes <= _MOST_WEIGHT_SHARE * room else stages


@contextmanager
def sole_run_in(output: Path) -> Iterator[None]:
    """Keeps a second run out of the folder, where the two would overwrite each other's answers and state."""
    output.mkdir(parents=True, exist_ok=True)
    with (path := output / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another training run is writing {output}") from None
        try:
            yield
        finally:
            path.unlink()


class TrainingRun:
    def __init__(self, options: EngineOptions, recipe: Recipe, output: Path, started: float) -> None:
        """`started` is when the command began, on the monotonic clock: loading counts against the budget too."""
        self._config = config = config_for(options, _PROMPT_TOKENS + max(recipe.max_tokens, DEFAULT_MAX_TOKENS))
        if not config.attention_layers:
            raise ValueError(f"an adapter starts as one of the model's attention layers, and {config.name} has none")
        self._options = replace(options, enable_prefix_caching=False)
        self._device = first_device(options.device)
        stages = recipe.stages
        exit_layer = exit_layer_for(config, stages)
        self.adapter = AdapterConfig(config.name, fingerprint(config, options.load_format), stages, exit_layer)
        self._output = output
        self._work = output / "in-progress"
        self._state_file = self._work / "state.json"
        self._budget = recipe.minutes * 60
        self._state = TrainingState(
            self.adapter.fingerprint, stages, recipe.max_tokens, recipe.chat_template_kwargs, exit_layer
        )
        if self._state_file.exists():
            self._resume(self._upgraded(TrainingState.read(self._state_file)))
        self._work.mkdir(parents=True, exist_ok=True)
        self._start = started - self._state.seconds
        self._rng = random.Random(f"{recipe.seed} {self._state.seconds}")
        torch.manual_seed(self._rng.getrandbits(63))
        self._saved_at = time.monotonic()

    def _upgraded(self, stored: TrainingState) -> TrainingState:
        """Upgrades a state of version 1 or 2 to version 3. That needs the model, so the file's reader cannot do it."""
        if stored.exit_layer is not None:
            return stored
        upgraded = replace(stored, exit_layer=exit_layer_of_version_1(self._config, self._state.stages))
        if stored.fingerprint == fingerprint(self._config, self._options.load_format, like=stored.fingerprint):
            upgraded.fingerprint = self._state.fingerprint  # Version 1's fingerprint covers only three tensors.
        return upgraded

    def _resume(self, stored: TrainingState) -> None:
        asked = self._state
        unfinished = f"{self._output} holds an unfinished run"
        if (stored.fingerprint, stored.stages) != (asked.fingerprint, asked.stages):
            raise ValueError(f"{unfinished} for another model or split; choose another folder")
        for name in ("max_tokens", "chat_template_kwargs"):
            if getattr(stored, name) != getattr(asked, name):
                began = f"--{name.replace('_', '-')} {json.dumps(getattr(stored, name))}"
                raise ValueError(f"{unfinished} with {began}; keep that, or choose another folder")
        assert stored.exit_layer is not None
        self._state = stored
        self.adapter.exit_layer = stored.exit_layer
        logger.info("resuming after %.1f minutes", stored.seconds / 60)

    def _at(self, share: float) -> float:
        """The time on the monotonic clock at which this share of the budget is spent."""
        return self._start + share * self._budget

    def _show(self, phase: str, detail: str = "") -> None:
        self._bar.set_description_str(phase, refresh=False)
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(min(int(time.monotonic() - self._start), math.ceil(self._budget)) - self._bar.n)

    def _save_state(self) -> None:
        self._saved_at = time.monotonic()
        self._state.seconds = self._saved_at - self._start
        self._state.write(self._state_file)

    def run(self, prompts: Iterator[Prompt]) -> AdapterConfig:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} s{postfix}"
        with tqdm(total=math.ceil(self._budget), bar_format=layout, mininterval=1 if os.isatty(2) else 30) as self._bar:
            if self._state.distilling_from is None:
                self._collect(self._state.untaken(prompts))
            elif self._options.spans_torchrun:
                torchrun.dismiss_the_uninvited()
            paths = answer_files(self._work)
            if len(read_answers(paths[:2])) < 3:  # Training, calibration and the report each need an answer.
                raise ValueError("too few answers were generated to train on; raise --minutes")
            student = Student(self._config, self._options.load_format, self._device)
            training, calibration, held_out = self._split(paths)
            self._distil(student, training)
            self._show("training the length predictor")
            layers = lengths.train_predictor(
                training, self._state.tokens, self._state.max_tokens, self._device, self._at(_PREDICTOR_TRAINED)
            )
            self._show("measuring")
            self._measure(student, layers, calibration, held_out)
        self._write_adapter(student, layers)
        shutil.rmtree(self._work)
        return self.adapter

    def _write_adapter(self, student: Student, layers: lengths.Layers) -> None:
        predictor: dict[str, Tensor] = {}
        for index, (weight, bias) in enumerate(layers):
            predictor |= {f"length.{index}.weight": weight, f"length.{index}.bias": bias}
        (self._output / CONFIG_FILE).unlink(missing_ok=True)  # A kill must not leave an old config with new weights.
        save_file(student.weights | predictor, self._output / WEIGHTS_FILE)
        write_atomically(self._output / CONFIG_FILE, self.adapter.to_json())

    def _collect(self, prompts: Iterator[Prompt]) -> None:
        def stored(tokens: int) -> None:
            self._state.tokens += tokens
            self._save_state()
            self._show("answering prompts", f"{self._state.tokens:,} tokens")

        recorder = Recorder(self._config)
        rng = random.Random(self._rng.getrandbits(63))
        tap = Tap(self.adapter.exit_layer, recorder.receive)
        with closing(Frontend(self._options, config=self._config, tap=tap)) as frontend:
            # A run that has no answers yet gets time to collect some, however slow loading was.
            least_seconds = 0 if answer_files(self._work) else 0.2 * self._budget
            deadline = max(self._at(_COLLECTED), time.monotonic() + least_seconds)
            most_bytes = min(64 * GB, shutil.disk_usage(self._work).free // 2)
            tokenizer, template = frontend.intake.tokenizer, frontend.intake.chat_template
            template_kwargs = self._state.chat_template_kwargs
            writer = PromptWriter(tokenizer, template, self._config.vocab_size, prompts, rng, template_kwargs)
            collector = Collector(frontend, recorder, writer, self._state.max_tokens, rng)
            collector.collect(self._work, deadline, most_bytes, stored)
        if refusals := collector.refusals:
            logger.warning("warning: %d prompt(s) were left out; the first because %s", len(refusals), refusals[0])

    def _split(self, paths: list[Path]) -> tuple[Iterator[Answer], list[Answer], list[Answer]]:
        """Divides the answers: an endless stream to train on, a list to calibrate on, and a list to report on."""
        if len(paths) < 8:
            answers = read_answers(paths)
            kept = [answer for index, answer in enumerate(answers) if index % 10 > 1]
            return itertools.cycle(self._rng.sample(kept, len(kept))), answers[0::10], answers[1::10]
        # The held-out files are neither the first, which have the short answers, nor the last, which were cut off.
        eighth = len(paths) // 8
        held_out = paths[3:-2:eighth][: min(8, eighth)]
        answers = read_answers(held_out)
        training = distil.shuffled([path for path in paths if path not in held_out], self._rng)
        return training, answers[0::2], answers[1::2]

    def _choose_layer(self, student: Student, answers: Iterator[Answer], scale: float) -> dict[str, Tensor]:
        """Starts from each of several later layers for a few steps, and keeps the one that learns best."""
        weights = open_weights(self._config, self._options.load_format, self._device)
        attending = self._config.attention_layers  # An adapter has KV, and no recurrent state.
        later = [layer for layer in attending if layer >= self.adapter.exit_layer] or attending[-1:]
        candidates = later[::-1][:: math.ceil(len(later) / _MOST_LAYERS_TRIED)]
        batches = distil.in_batches(distil.in_pieces(answers), _TRIAL_BATCH_TOKENS)
        seconds = (self._at(_LAYER_CHOSEN) - time.monotonic()) / len(candidates)
        trial: list[list[Answer]] = []
        losses: dict[int, float] = {}
        for layer in candidates:
            student.like_layer = layer
            distiller = distil.Distiller(student, initial_weights(self._config, weights, layer), scale)
            end = time.monotonic() + seconds
            step_losses = [distiller.step(batch, 1.0) for batch in trial]
            is_growing = not losses  # The first candidate sets the trial's length.
            while is_growing:
                trial.append(next(batches))
                step_losses.append(distiller.step(trial[-1], 1.0))
                is_growing = time.monotonic() < end and len(trial) < _MOST_TRIAL_BATCHES
            losses[layer] = sum(step_losses[len(step_losses) // 2 :])
            self._show("choosing a layer to start from")
        self._state.layer = min(losses, key=losses.__getitem__)
        return initial_weights(self._config, weights, self._state.layer)

    def _distil(self, student: Student, answers: Iterator[Answer]) -> None:
        checkpoint = self._work / "adapter.safetensors"
        scale = distil.stream_scale(list(itertools.islice(answers, 8)))

        def save() -> None:
            save_file(student.weights, checkpoint)  # safetensors renames a whole file into place.
            self._save_state()

        def stepped(loss: float) -> None:
            self._show("distilling", f"loss {loss:.2f}")
            if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
                save()

        if self._state.distilling_from is None:
            weights = self._choose_layer(student, answers, scale)
            self._state.distilling_from = time.monotonic() - self._start
        else:
            weights = {name: tensor.to(self._device, copy=True) for name, tensor in load_file(checkpoint).items()}
        student.like_layer = self.adapter.like_layer = self._state.layer
        distiller = distil.Distiller(student, weights, scale)
        save()
        distiller.train(answers, self._start + self._state.distilling_from, self._at(_DISTILLED), stepped)
        save()

    def _measure(
        self, student: Student, layers: lengths.Layers, calibration: list[Answer], held_out: list[Answer]
    ) -> None:
        scored = partial(lengths.scores_and_labels, layers, max_tokens=self._state.max_tokens)
        figures = {}
        for tokens, to_fit, to_test in zip(LENGTH_THRESHOLDS, scored(calibration), scored(held_out), strict=True):
            cutoff = lengths.calibrate(*to_fit)
            precision, recall = lengths.precision_and_recall(*to_test, cutoff)
            self.adapter.length_cutoffs.append(cutoff)
            self.adapter.length_precisions.append(precision)
            figures[f"under {tokens}"] = precision, recall
        self.adapter.report = {
            "answer tokens generated": self._state.tokens,
            "answers that ended": statistics.fmean(bool(answer.ended) for answer in calibration + held_out),
            "started from layer": self._state.layer,
            "held out": distil.measure_accuracy(student, held_out),
            "length precision and recall": figures,
        }
