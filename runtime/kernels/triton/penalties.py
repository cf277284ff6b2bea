"""Penalties in one launch, from paged token ids. `kernels/reference.py` defines them.

A program takes one row. It counts the row's tokens in scratch memory, then goes over them again, and whichever lane
first takes a token's count changes its logit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Penalised

_LANES = 1024


@triton.jit
def _tokens_at(
    tokens: tl.tensor, table: tl.tensor, positions: tl.tensor, length: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    blocks = tl.load(table + positions // BLOCK_SIZE, mask=positions < length, other=0)
    return tl.load(tokens + blocks * BLOCK_SIZE + positions % BLOCK_SIZE, mask=positions < length, other=0)


@triton.jit
def _penalise(
    logits: tl.tensor,
    rows: tl.tensor,  # This and the next three are the fields of `Penalised`.
    strengths: tl.tensor,
    block_ids: tl.tensor,
    tokens: tl.tensor,
    scratch: tl.tensor,  # zeros, [penalised, VOCAB]: twice a token's count in the output, plus 1 if it is in the prompt
    VOCAB: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    fields = rows + 4 * tl.program_id(0)
    strength = strengths + 3 * tl.program_id(0)
    row = logits + tl.load(fields).to(tl.int64) * VOCAB
    marks = scratch + tl.program_id(0).to(tl.int64) * VOCAB
    table = block_ids + tl.load(fields + 1)
    length = tl.load(fields + 2)
    prompt_len = tl.load(fields + 3)
    repetition = tl.load(strength)
    presence = tl.load(strength + 1)
    frequency = tl.load(strength + 2)
    for first in range(0, length, LANES):
        positions = first + tl.arange(0, LANES)
        seen = _tokens_at(tokens, table, positions, length, BLOCK_SIZE)
        tl.atomic_or(marks + seen, 1, mask=(positions < length) & (positions < prompt_len), sem="relaxed")
        tl.atomic_add(marks + seen, 2, mask=(positions < length) & (positions >= prompt_len), sem="relaxed")
    tl.debug_barrier()
    for first in range(0, length, LANES):
        positions = first + tl.arange(0, LANES)
        seen = _tokens_at(tokens, table, positions, length, BLOCK_SIZE)
        mark = tl.atomic_xchg(marks + seen, 0, mask=positions < length, sem="relaxed")
        is_first = (positions < length) & (mark > 0)
        x = tl.load(row + seen, mask=is_first, other=0.0)
        generated = (mark >> 1).to(tl.float32)
        x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        tl.store(row + seen, x - frequency * generated - presence * tl.minimum(generated, 1.0), mask=is_first)


def penalise(logits: Tensor, penalised: Penalised) -> None:
    rows, strengths, block_ids, tokens, _ = penalised
    scratch = logits.new_zeros(len(rows), logits.shape[1], dtype=torch.int32)
    sizes = logits.shape[1], tokens.shape[1], _LANES
    _penalise[(len(rows),)](logits, rows, strengths, block_ids, tokens, scratch, *sizes, num_warps=8)
