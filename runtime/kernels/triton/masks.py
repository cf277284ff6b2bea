"""Rules out the tokens that a constraint does not allow. It only writes: no logit is read."""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 4096  # the tokens that one program takes


@triton.jit
def _mask(
    logits: tl.tensor,  # [rows, VOCAB]
    chosen: tl.tensor,  # [rows]: the index of each row's mask, or a negative number for none
    masks: tl.tensor,  # [masks, WORDS]: a bit for each token, which is set if the token is allowed
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    mask_index = tl.load(chosen + row).to(tl.int64)
    is_masked = (mask_index >= 0) & (tokens < VOCAB)
    words = tl.load(masks + mask_index * WORDS + tokens // 32, mask=is_masked, other=-1)
    is_banned = (words >> tokens % 32 & 1) == 0
    tl.store(logits + row * VOCAB + tokens, float("-inf"), mask=is_banned)


def mask(logits: Tensor, chosen: Tensor, masks: Tensor) -> None:
    rows, vocab = logits.shape
    _mask[rows, triton.cdiv(vocab, _TOKENS)](logits, chosen, masks, vocab, masks.shape[1], _TOKENS, num_warps=8)
