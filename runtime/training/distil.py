"""Trains the adapter on the stored answers, against the clock, and measures it."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.training.data import Answer, read_answers
from runtime.training.student import PIECE_ROWS, Student

_LEARNING_RATE = 0.012  # Each tensor's rate is this times its own root mean square.
_BATCH_TOKENS = {"cpu": 768, "cuda": 4096}
_FILES_MIXED = 4


def in_pieces(answers: Iterable[Answer]) -> Iterator[Answer]:
    """Cuts each long answer into several. Each piece has the pieces before it as part of its prompt."""
    for answer in answers:
        for first in range(0, answer.length, PIECE_ROWS):
            rows = slice(first, first + PIECE_ROWS)
            hidden = answer.hidden[: answer.first_row + rows.stop]
            yield Answer(hidden, answer.top_tokens[rows], answer.top_logprobs[rows], answer.ended)


def in_batches(answers: Iterable[Answer], tokens: int) -> Iterator[list[Answer]]:
    batch: list[Answer] = []
    for answer in answers:
        batch.append(answer)
        if sum(each.length for each in batch) >= tokens:
            yield batch
            batch = []
    if batch:
        yield batch


def shuffled(paths: list[Path], rng: random.Random) -> Iterator[Answer]:
    """The files' answers in random order, epoch after epoch, with a few files in memory at a time."""
    while True:
        order = rng.sample(paths, len(paths))
        for first in range(0, len(order), _FILES_MIXED):
            answers = read_answers(order[first : first + _FILES_MIXED])
            yield from rng.sample(answers, len(answers))


def share_elapsed(start: float, end: float) -> float:
    """How much of the time from `start` to `end` has passed."""
    return (time.monotonic() - start) / max(end - start, 1e-9)


def rate_share(done: float) -> float:
    """The learning rate's factor when `done` of the time has passed: a short warm-up, then down to almost nothing."""
    warm_up = 0.05 + done / 0.02
    decay = (1 - done) / 0.7
    return max(0.01, min(warm_up, decay, 1.0))


class Distiller:
    def __init__(self, student: Student, weights: dict[str, Tensor], stream_scale: float) -> None:
        """`stream_scale` is the residual stream's size at the exit, which the input map must be able to move."""
        self._student = student
        student.weights = weights
        groups = []
        for name, tensor in weights.items():
            own_scale = float(tensor.detach().square().mean().sqrt())
            scale = stream_scale / len(tensor) ** 0.5 if name == "input.weight" else own_scale
            groups.append({"params": [tensor.requires_grad_()], "peak": _LEARNING_RATE * max(scale, 1e-3)})
        self._optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    def step(self, batch: list[Answer], rate: float) -> float:
        """Takes one step at `rate` times the peak learning rate, and returns the loss."""
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * rate
        loss = self._student.loss(batch)
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()

    def train(self, answers: Iterator[Answer], start: float, end: float, progress: Callable[[float], None]) -> None:
        """Runs until `end`, on a schedule that began at `start`, perhaps in an earlier process."""
        for batch in in_batches(in_pieces(answers), _BATCH_TOKENS[self._student.device.type]):
            loss = self.step(batch, rate_share(share_elapsed(start, end)))
            progress(loss)
            if time.monotonic() >= end:
                return


def stream_scale(answers: list[Answer]) -> float:
    """The residual stream's size at the exit: the median root mean square of the answers' rows."""
    rows = torch.cat([answer.hidden[answer.first_row :] for answer in answers]).float()
    return float(rows.square().mean(1).sqrt().median())


def accuracy_report(correct: Tensor, confidence: Tensor) -> dict[str, Any]:
    ranked = correct[confidence.argsort(descending=True)].float()
    counts = {drop: max(1, len(ranked) * (100 - drop) // 100) for drop in (10, 20, 30, 50, 70)}
    kept = {f"{drop}%": ranked[:count].mean().item() for drop, count in counts.items()}
    return {
        "tokens": len(ranked),
        "accuracy": ranked.mean().item(),
        "accuracy after dropping the least confident": kept,
    }


@torch.no_grad()
def measure_accuracy(student: Student, answers: Iterable[Answer]) -> dict[str, Any]:
    """How often the adapter's likeliest token is the model's, overall and among the more confident drafts."""
    correct, confidence = [], []
    for answer in in_pieces(answers):
        top = student.logits(student.hidden([answer])).softmax(1).max(1)
        correct.append(top.indices.cpu() == answer.top_tokens[:, 0])
        confidence.append(top.values.cpu())
    return accuracy_report(torch.cat(correct), torch.cat(confidence))
