"""Trains the remaining-length predictor on the adapter's hidden states, and calibrates its cut-offs."""

import time
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.engine.lookahead import THRESHOLDS
from runtime.pipeline.adapter import length_logits, predictor_shapes
from runtime.training.data import Answer
from runtime.training.distil import in_batches, schedule
from runtime.training.student import Student

Layers = list[tuple[Tensor, Tensor]]
TARGET_PRECISION = 0.8
NEVER = 2.0  # a cut-off that no score reaches


def labels(answers: list[Answer]) -> tuple[Tensor, Tensor]:
    """[rows, thresholds] each: whether fewer tokens than that follow the one drawn, and whether that is known.

    An answer cut off by a token limit is not an ending: near the cut, nothing is known.
    """
    following = torch.cat([torch.arange(len(answer.top_tokens)).flip(0) for answer in answers])
    ended = torch.cat([answer.ended.expand(len(answer.top_tokens)) for answer in answers])
    near_end = following[:, None] < torch.tensor(THRESHOLDS)
    return near_end & ended[:, None], ~near_end | ended[:, None]


def train_predictor(student: Student, answers: Iterator[Answer], hidden_size: int, end: float) -> Layers:
    linears = [
        torch.nn.Linear(inputs, outputs, device=student.device) for outputs, inputs in predictor_shapes(hidden_size)
    ]
    layers: Layers = [(linear.weight, linear.bias) for linear in linears]
    optimiser = torch.optim.AdamW([tensor for layer in layers for tensor in layer], weight_decay=0.3, fused=True)
    start = time.monotonic()
    for batch in in_batches(answers, 2048):
        with torch.no_grad():
            hidden = student.hidden(batch)
        truth, known = (part.to(student.device).float() for part in labels(batch))
        optimiser.param_groups[0]["lr"] = 2e-3 * schedule((time.monotonic() - start) / max(end - start, 1e-9))
        F.binary_cross_entropy_with_logits(length_logits(F.dropout(hidden, 0.1), layers), truth, known).backward()
        optimiser.step()
        optimiser.zero_grad()
        if time.monotonic() >= end:
            break
    return layers


@torch.no_grad()
def scores_and_labels(student: Student, layers: Layers, answers: Iterable[Answer]) -> list[tuple[Tensor, Tensor]]:
    """For each threshold, the scores and the truth at the positions where it is known."""
    parts = [(length_logits(student.hidden([answer]), layers).sigmoid().cpu(), *labels([answer])) for answer in answers]
    scores, truth, known = (torch.cat(column).T for column in zip(*parts, strict=True))
    return [(score[mask], true[mask]) for score, true, mask in zip(scores, truth, known, strict=True)]


def calibrate(scores: Tensor, truth: Tensor, precision: float = TARGET_PRECISION) -> float:
    """The lowest cut-off that reaches `precision`."""
    ranked, order = scores.sort(descending=True)
    counts = torch.arange(1, len(scores) + 1)
    # The extra two are imagined misses, so that a few lucky rows at the top do not count as precision.
    (precise,) = torch.nonzero(truth[order].cumsum(0) / (counts + 2) >= precision, as_tuple=True)
    return ranked[precise[-1]].item() if len(precise) else NEVER


def precision_and_recall(scores: Tensor, truth: Tensor, cutoff: float) -> tuple[float, float]:
    said = scores >= cutoff
    hits = int((said & truth).sum())
    return hits / max(int(said.sum()), 1), hits / max(int(truth.sum()), 1)
