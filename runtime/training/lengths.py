"""Trains the remaining-length predictor on the first stage's output, and calibrates its cut-offs."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.chunk import LENGTH_THRESHOLDS
from runtime.model.drafters.adapter import length_inputs, length_logits, predictor_shapes
from runtime.training.data import Answer
from runtime.training.distil import in_batches, rate_share, share_elapsed

Layers = list[tuple[Tensor, Tensor]]  # Each layer is a weight and a bias.
TARGET_PRECISION = 0.8
NEVER = 2.0  # No score reaches this cut-off.
_MOST_EPOCHS = 4  # An answer has only one ending, so more epochs would memorise the endings.
_SHUFFLED_ROWS, _BATCH_ROWS = 2**16, 256
_COUNT_WEIGHT = 4  # The two token counts are scaled up, since among hundreds of inputs they would be slow to matter.


def labels(answers: list[Answer], max_tokens: int) -> tuple[Tensor, Tensor]:
    """Two [rows, thresholds] tensors: whether fewer tokens than that follow a position, and whether that is known.

    An answer cut off by a token limit is not an ending: near the cut, nothing is known. Near `max_tokens`, true endings
    are left out too, or all answers that get there would seem to end.
    """
    positions = [torch.arange(answer.length) for answer in answers]
    thresholds = torch.tensor(LENGTH_THRESHOLDS)
    near_end = torch.cat([each.flip(0) for each in positions])[:, None] < thresholds
    ended = torch.cat([answer.ended.expand(answer.length) for answer in answers])[:, None]
    near_cut = near_end & ~ended
    near_limit = torch.cat(positions)[:, None] + thresholds >= max_tokens
    return near_end & ended, ~(near_cut | near_limit)


def inputs(answers: list[Answer]) -> Tensor:
    """The predictor's input for each token of the answers. The last two columns come from the token counts."""

    def of(answer: Answer) -> Tensor:
        generated = torch.arange(answer.length)
        prompt = torch.full_like(generated, answer.first_row + 1)
        return length_inputs(answer.hidden[answer.first_row :], torch.stack([prompt, generated], dim=1))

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
    sample = next(in_batches(answers, 8192))
    spread, mean = torch.std_mean(inputs(sample).to(device), dim=0)
    scale = 1 / spread.clamp(min=1e-2)
    hidden_size = len(mean) - 2
    scale[hidden_size:] *= _COUNT_WEIGHT
    linears = [torch.nn.Linear(shape[1], shape[0], device=device) for shape in predictor_shapes(hidden_size)]
    layers: Layers = [(linear.weight, linear.bias) for linear in linears]
    optimiser = torch.optim.AdamW([tensor for layer in layers for tensor in layer], weight_decay=1.0, fused=True)
    start, seen = time.monotonic(), 0
    for batch in _shuffled_rows(answers, min(tokens, _SHUFFLED_ROWS), max_tokens):
        x, truth, known = (column.to(device).float() for column in batch)
        x = (x - mean) * scale
        x[:, :hidden_size] = F.dropout(x[:, :hidden_size], 0.2)
        done = max(share_elapsed(start, end), seen / (_MOST_EPOCHS * tokens))
        optimiser.param_groups[0]["lr"] = 2e-3 * rate_share(done)
        F.binary_cross_entropy_with_logits(length_logits(x, layers), truth, weight=known).backward()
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
    precisions = truth[order].cumsum(0) / (counts + 2)
    (precise,) = torch.nonzero(precisions >= precision, as_tuple=True)
    return ranked[precise[-1]].item() if len(precise) else NEVER


def precision_and_recall(scores: Tensor, truth: Tensor, cutoff: float) -> tuple[float, float]:
    predicted = scores >= cutoff
    hits = int((predicted & truth).sum())
    return hits / max(int(predicted.sum()), 1), hits / max(int(truth.sum()), 1)
