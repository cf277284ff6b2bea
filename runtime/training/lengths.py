"""Trains the remaining-length predictor on the first stage's output, and calibrates its cut-offs."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.chunk import LENGTH_THRESHOLDS
from runtime.model.drafters.adapter import length_inputs, length_logits, predictor_shapes
from runtime.training.data import Answer
from runtime.training.distil import in_batches, rate_share

Layers = list[tuple[Tensor, Tensor]]
TARGET_PRECISION = 0.8
NEVER = 2.0  # a cut-off that no score reaches
_MOST_EPOCHS = 4  # An answer has only one ending, so more epochs would memorise the endings.
_SHUFFLED_ROWS, _BATCH_ROWS = 2**16, 256
_COUNT_WEIGHT = 4  # The two token counts are scaled up, since among hundreds of inputs they would be slow to matter.


def labels(answers: list[Answer], max_tokens: int) -> tuple[Tensor, Tensor]:
    """Two [rows, thresholds] tensors: whether fewer tokens than that follow a position, and whether that is known.

    An answer cut off by a token limit is not an ending: near the cut, nothing is known. Near `max_tokens`, true endings
    are left out too, or all answers that get there would seem to end.
    """
    positions = [torch.arange(len(answer.top_tokens)) for answer in answers]
    thresholds = torch.tensor(LENGTH_THRESHOLDS)
    near_end = torch.cat([each.flip(0) for each in positions])[:, None] < thresholds
    ended = torch.cat([answer.ended.expand(len(answer.top_tokens)) for answer in answers])[:, None]
    return near_end & ended, (~near_end | ended) & (torch.cat(positions)[:, None] + thresholds < max_tokens)


def inputs(answers: list[Answer]) -> Tensor:
    def of(answer: Answer) -> Tensor:
        generated = torch.arange(len(answer.top_tokens))
        prompt = torch.full_like(generated, len(answer.hidden) - len(generated) + 1)
        return length_inputs(answer.hidden[-len(generated) :], torch.stack([prompt, generated], dim=1))

    return torch.cat([of(answer) for answer in answers])


def _shuffled_rows(answers: Iterator[Answer], most: int, max_tokens: int) -> Iterator[tuple[Tensor, ...]]:
    """Batches of inputs and labels, mixed from many answers, since one answer's rows are too alike."""
    for group in in_batches(answers, most):
        columns = inputs(group), *labels(group, max_tokens)
        for rows in torch.randperm(len(columns[0])).split(_BATCH_ROWS):
            yield tuple(column[rows] for column in columns)


def train_predictor(
    answers: Iterator[Answer], tokens: int, max_tokens: int, device: torch.device, end: float
) -> Layers:
    """Trains until the time `end` at the latest. `answers` never ends, and has about `tokens` in an epoch."""
    spread, mean = torch.std_mean(inputs(next(in_batches(answers, 8192))).to(device), dim=0)
    scale = 1 / spread.clamp(min=1e-2)
    scale[-2:] *= _COUNT_WEIGHT
    linears = [torch.nn.Linear(shape[1], shape[0], device=device) for shape in predictor_shapes(len(mean) - 2)]
    layers: Layers = [(linear.weight, linear.bias) for linear in linears]
    optimiser = torch.optim.AdamW([tensor for layer in layers for tensor in layer], weight_decay=1.0, fused=True)
    start, seen = time.monotonic(), 0
    for batch in _shuffled_rows(answers, min(tokens, _SHUFFLED_ROWS), max_tokens):
        x, truth, known = (column.to(device).float() for column in batch)
        x = (x - mean) * scale
        x[:, :-2] = F.dropout(x[:, :-2], 0.2)
        done = max((time.monotonic() - start) / max(end - start, 1e-9), seen / (_MOST_EPOCHS * tokens))
        optimiser.param_groups[0]["lr"] = 2e-3 * rate_share(done)
        F.binary_cross_entropy_with_logits(length_logits(x, layers), truth, known).backward()
        optimiser.step()
        optimiser.zero_grad()
        seen += len(x)
        if done >= 1:
            break
    (weight, bias), *rest = [(weight.detach().cpu(), bias.detach().cpu()) for weight, bias in layers]
    weight = weight * scale.cpu()  # The standardisation of the inputs is folded into the first layer.
    return [(weight, bias - weight @ mean.cpu()), *rest]


def scores_and_labels(layers: Layers, answers: list[Answer], max_tokens: int) -> list[tuple[Tensor, Tensor]]:
    """For each threshold, the scores and the truth at the positions where it is known."""
    scores = length_logits(inputs(answers), layers).sigmoid()
    truth, known = labels(answers, max_tokens)
    return [(score[mask], true[mask]) for score, true, mask in zip(scores.T, truth.T, known.T, strict=True)]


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
