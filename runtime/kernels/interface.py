"""The operations that a decoder needs, and the batch layout that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TOKEN = -1  # what is drawn from logits that hold NaN or +inf, or nothing above -inf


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


class Norm(NamedTuple):
    """An RMS norm."""

    gains: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    attention_out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


Forward = Callable[[Tensor, Batch, list[Tensor]], None]  # as Stage.forward
Attention = Callable[[Tensor, Tensor], Tensor]  # from a layer's qkv and kv, to [tokens, heads * head_dim]


class Kernels(ABC):
    """One back end. Activations are contiguous [tokens, width]; arithmetic is float32, rounded once.

    `kv` is one layer of the cache, [blocks, 2, kv_heads, block_size, head_dim], with any block stride.
    `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim].
    """

    name: str

    def computing(self) -> AbstractContextManager[None]:
        """What a step's operations run inside."""
        return nullcontext()

    def pack(self, weights: Tensor, bias: Tensor | None = None) -> Matrix:
        """Prepares [outputs, inputs] weights for `linear` and `embed`."""
        return Matrix(weights, bias, len(weights))

    def first_outputs(self, matrix: Matrix, outputs: int) -> Matrix:
        """A view of an unbiased matrix with only its first `outputs`."""
        return Matrix(matrix.weights[:outputs], None, outputs)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Rows of a packed matrix, so that a tied head and embedding are one copy."""
        return F.embedding(tokens, table.weights)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        """A product with what surrounds it, so that a back end can fuse as it likes. This is its definition."""
        y = self.multiply(self.rms_norm(x, norm) if norm else x, matrix, float_out)
        y = self.silu_mul(y) if gated else y
        return y if add_to is None else add_to.add_(y)

    def multiply(self, x: Tensor, matrix: Matrix, float_out: bool) -> Tensor:
        """x W^T + bias, as float32 if `float_out`."""
        out = F.linear(x, matrix.weights, matrix.bias)
        return out.to(torch.float32) if float_out else out

    def fuse(self, layers: Sequence[Layer], rotations: Tensor) -> Forward | None:
        """A faster way through these layers than one operation at a time, if the back end has one."""
        return None

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(left half) * right half."""

    @abstractmethod
    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        """Normalises (if `norms`) and rotates q and k in place, then writes k and v to their slots.

        `rotations` is float32 [positions, head_dim]: the cosines, then the sines.

        Where v is not finite it becomes 0, and k becomes NaN. A masked key does no harm, but a masked value is still
        multiplied by 0, so it would spoil earlier positions, which other requests may share.
        """

    @abstractmethod
    def attention_for(self, batch: Batch, heads: int, like_kv: Tensor) -> Attention:
        """Causal attention of each query over its request's cached KV, prepared once for all layers."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One int32 token for each row of float32 `logits`, which it may overwrite; or NO_TOKEN.

        `settings` is int32 [rows, 6]: the low and high words of a well-mixed noise key, top_k (0 for none), and the
        float32 bits of temperature (0 for greedy), top_p and min_p.
        """


def query_heads(qkv: Tensor, kv: Tensor) -> int:
    _, _, kv_heads, _, head_dim = kv.shape
    return qkv.shape[1] // head_dim - 2 * kv_heads
