"""The operations that a decoder needs, and the batch layout that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """Where a ragged batch's tokens lie, in their requests and in the cache. Tensors are int32.

    Padding is tokens with slot -1 and requests with no queries; it touches no KV.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] block id * block size + offset, where each token's KV goes
    query_starts: Tensor  # [requests + 1] each request's first token
    kv_lens: Tensor  # [requests] context length, this batch's tokens included
    table_starts: Tensor  # [requests] each request's first entry in block_ids
    block_ids: Tensor  # every request's block table, end to end
    max_query_len: int
    all_from_start: bool = False  # no padding, and no request has earlier KV


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer, with its weights in the layout of the kernels that packed it."""

    weights: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    qk_norms: tuple[Tensor, Tensor] | None
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


Forward = Callable[[Tensor, Batch, list[Tensor]], bool]  # as Stage.forward; False if it leaves this batch undone


class Kernels(ABC):
    """One back end. Activations are contiguous [tokens, width]; arithmetic is float32, rounded once.

    `kv` is one layer of the cache, [blocks, 2, kv_heads, block_size, head_dim], with any block stride.
    `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim].
    """

    name: str

    def pack(self, weights: Tensor, bias: Tensor | None = None) -> Matrix:
        """Prepares [outputs, inputs] weights for `linear` and `embed`."""
        return Matrix(weights, bias, len(weights))

    def first_outputs(self, matrix: Matrix, outputs: int) -> Matrix:
        """A view of an unbiased matrix with only its first `outputs`."""
        return Matrix(matrix.weights[:outputs], None, outputs)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Rows of a packed matrix, so that a tied head and embedding are one copy."""
        return F.embedding(tokens, table.weights)

    def linear(self, x: Tensor, matrix: Matrix, float_out: bool = False) -> Tensor:
        """x W^T + bias, as float32 if `float_out`."""
        out = F.linear(x, matrix.weights, matrix.bias)
        return out.to(torch.float32) if float_out else out

    def fuse(self, layers: Sequence[Layer], rotations: Tensor, eps: float) -> Forward | None:
        """A faster way through these layers than one operation at a time, if the back end has one."""
        return None

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the sum normalised."""

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(left half) * right half."""

    @abstractmethod
    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> None:
        """Normalises (if `norms`) and rotates q and k in place, then writes k and v to their slots.

        `rotations` is float32 [positions, head_dim]: the cosines, then the sines.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """Causal attention of each query over its request's cached KV: [tokens, heads * head_dim]."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One int32 token for each row of float32 `logits`, which it may overwrite.

        `settings` is int32 [rows, 6]: the low and high words of a well-mixed noise key, top_k (0 for none), and the
        float32 bits of temperature (0 for greedy), top_p and min_p.
        """


def query_heads(qkv: Tensor, kv: Tensor) -> int:
    _, _, kv_heads, _, head_dim = kv.shape
    return qkv.shape[1] // head_dim - 2 * kv_heads
