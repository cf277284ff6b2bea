"""The operations that a decoder needs, and the batch layout that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels import scale_search
from runtime.kernels.quantised import (
    Quantised,
    Scaling,
    WeightFormat,
    head_dim_of,
    pack_codes,
    rounded_to_fp4,
    rounded_to_fp8,
    unpack_codes,
)

if TYPE_CHECKING:
    from runtime.kernels.cases import Case

PLAIN = "PyTorch"  # the name of the variant that is the reference itself
EARLY_LAUNCH = "early launch"  # the name under which programmatic dependent launch is proven
CELL_POSITIONS = 16  # A recurrent layer saves its state once in this many positions, and can always roll back so far.
CONV_WIDTH = 4
LEAST_TOTAL_WEIGHT = 1e-20  # It is added to the sum that renormalises experts' weights, since sigmoids may all be 0.


@dataclass(frozen=True, slots=True)
class Batch:
    """Where a ragged batch's tokens lie, in their requests and in one cache group. Tensors are int32.

    Padding is tokens with slot -1 and requests with no queries; it touches no KV.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] block id * block size + offset, where each token's KV goes
    query_starts: Tensor  # [requests + 1] each request's first token
    kv_lens: Tensor  # [requests] context length, this batch's tokens included
    table_starts: Tensor  # [requests] where position 0 is in block_ids, or would be if a window had kept it
    block_ids: Tensor  # every request's block table, end to end. A recurrent layer's cells lie before its start
    max_query_len: int
    all_from_start: bool = False  # The batch has no padding, and no request has earlier KV.
    group: int = 0  # the index of the cache group


@dataclass(frozen=True, slots=True)
class Matrix:
    """(x W^T + bias) * scale, with W in the layout of the kernels that packed it. Experts have a W each."""

    weights: Tensor
    bias: Tensor | None
    outputs: int
    scale: float = 1.0
    scaling: Scaling | None = None  # the scales and zeros, if `weights` are codes

    @property
    def by_output(self) -> list[Tensor]:
        """The tensors of an unbiased matrix that have a part for each output."""
        return [self.weights, *self.scaling.by_output] if self.scaling else [self.weights]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """A copy with `change` applied to each tensor of `by_output`."""
        return replace(self, weights=change(self.weights), scaling=self.scaling and self.scaling.mapped(change))

    def on_host(self) -> "Matrix":
        moved = self.mapped(Tensor.cpu)
        if moved.scaling is None or moved.scaling.order is None:
            return moved
        return replace(moved, scaling=moved.scaling._replace(order=moved.scaling.order.cpu()))


class Norm(NamedTuple):
    """An RMSNorm's parameters."""

    gains: Tensor  # float32 [width], or [groups, width] if each group of columns is normalised alone
    eps: float


class Gate(IntEnum):
    """The function that a gate goes through before it multiplies a value."""

    SILU = 1
    GELU = 2  # the tanh approximation
    RELU = 3
    SIGMOID = 4
    IDENTITY = 5


class Rotary(NamedTuple):
    """RoPE's tables. Element i of a head rotates with element i + half, for i < half; `half` may be 0."""

    table: Tensor  # float32 [positions, 2 * half]: the cosines, then the sines
    query_scales: Tensor | None = None  # float32 [positions]


class AttentionRule(NamedTuple):
    """Which keys a query sees, and how it weighs them."""

    scale: float
    window: int = 0  # A query sees this many keys, its own included; 0 for all.
    causal: bool = True  # If not, it also sees all later keys.
    has_sinks: bool = False  # Each head has one more score, which joins the softmax and has no value.
    shares_kv: bool = False  # The KV is an earlier layer's, so `qkv` has queries alone.


class Activation(NamedTuple):
    """What lies between a feed-forward's two matmuls: gate(left half) * right half.

    With a `limit` it is gpt-oss's: g sigmoid(alpha g) (1 + clamp(right, -limit, limit)), where g = min(left, limit).
    """

    gate: Gate
    has_halves: bool = True  # If not, each output gates itself. With ReLU that is squared ReLU.
    limit: float = 0.0
    alpha: float = 1.0

    def width(self, outputs: int) -> int:
        """The activation's outputs, from that many of the first matmul."""
        return outputs // 2 if self.has_halves else outputs


class Routing(NamedTuple):
    """A token takes the `chosen` experts with the top scores, and the first of equal ones. Scores are their weights."""

    chosen: int
    renormalise: bool = True  # The chosen experts' weights sum to 1.
    sigmoid: bool = False  # Scores are the router logits' sigmoids, and not their softmax.
    groups: int = 1  # As in DeepSeek-V3, a group of experts is ranked by the sum of its two top scores,
    chosen_groups: int = 1  # and a token chooses only within this many of the top groups.


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of feed-forwards. A matrix's bias is [experts, outputs]."""

    gate_up: Matrix
    down: Matrix
    activation: Activation
    routing: Routing
    score_biases: Tensor | None = None  # float32 [experts]: with sigmoids, they sway the choice and not the weights
    weight_scales: Tensor | None = None  # float32 [experts]: they multiply the chosen experts' weights


class DeltaShape(NamedTuple):
    """The sizes of a recurrent layer. Value heads share key heads, as query heads do in attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    is_mamba: bool = False

    @property
    def gates(self) -> int:
        """How many of b and a a value head has. Mamba-2's dt serves as both."""
        return 1 if self.is_mamba else 2

    @property
    def record(self) -> int:
        """The elements that a value head keeps of a position: its q, k, v, b and a, padded for wide loads."""
        return -(-(2 * self.key_dim + self.value_dim + 2) // 8) * 8

    @property
    def head_state(self) -> int:
        """The floats of a value head's state: its matrix, then the records that the convolution still needs."""
        return self.key_dim * self.value_dim + (CONV_WIDTH - 1) * self.record


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """Gated DeltaNet (Yang et al., 2025). For each value head, with a state S of [key_dim, value_dim]:

    q, k, v = silu(conv(q, k, v));  q /= |q| sqrt(key_dim);  k /= |k|
    S *= exp(-decay_rate softplus(a + step_bias));  S += k sigmoid(b) (v - k S);  out = norm(q S) silu(z)

    Mamba-2 (Dao and Gu, 2024) is the same without the correction. It calls q, k, v and a C, B, x and dt:

    q, k, v = silu(conv(q, k, v) + bias);  step = clamp(softplus(a + step_bias), *step_limits)
    S *= exp(-decay_rate step);  S += k step v;  out = (q S + skip v) silu(z)
    """

    shape: DeltaShape
    conv: Tensor  # float32 [CONV_WIDTH, the channels of q, k and v], oldest first; Mamba-2's bias is one more row
    decay_rates: Tensor  # float32 [value_heads]
    step_biases: Tensor  # float32 [value_heads]
    gains: Tensor  # float32: the norm's, [value_dim], or Mamba-2's skips, [value_heads]
    eps: float = 0.0
    step_limits: tuple[float, float] = (0.0, math.inf)


class Cells(NamedTuple):
    """Where a recurrent layer keeps its requests' past.

    Positions are cut into cells of CELL_POSITIONS. A cell holds the state at its start, and a log of its positions'
    records, from which the state at any of them is rebuilt. A request has two: one for even cells, one for odd.

    Each is `state_blocks` and then `log_blocks` of the cache's blocks, taken as flat memory. The states are float32
    [layers, value_heads, head_state]. The log has the model's dtype, and each position has an equal share of it, which
    begins with [layers, value_heads, record].
    """

    blocks: Tensor  # uint8 [blocks, block_bytes], with any block stride
    state_blocks: int
    log_blocks: int
    layer: int  # this layer's index among the recurrent layers that share these blocks


class Penalised(NamedTuple):
    """The rows of logits that have penalties, and where the tokens that they have seen lie."""

    rows: Tensor  # int32 [penalised, 4]: the row, its first entry in `block_ids`, its tokens, those of its prompt
    strengths: Tensor  # float32 [penalised, 3]: repetition, presence, frequency
    block_ids: Tensor
    tokens: Tensor  # int32 [blocks, block_size]
    seen: int  # the tokens of all the rows together


class Numerics(NamedTuple):
    """What a back end must keep exact, and what it may round."""

    batch_invariant: bool = False
    fp8_activations: bool = False  # Many rows may be rounded to FP8 where they meet FP8 weights.


class Variant(NamedTuple):
    """One way to run a case."""

    name: str  # the kernel, and after a colon its launch shape if it has several
    run: Callable[..., Any]  # takes the arguments of the case's method, all by position
    can_be_captured: bool = True
    rounds_to_fp8: bool = False


Forward = Callable[[Tensor, Sequence[Batch]], None]  # updates the residual stream in place
# It takes a layer's qkv, its kv and any float32 sinks, [heads], and gives [tokens, heads * head_dim].
Attention = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Kernels(ABC):
    """One back end. Activations are contiguous [tokens, width]; arithmetic is float32, rounded once.

    `kv` is one layer of the cache, [blocks, 2, kv_heads, block_size, head_dim], with any block stride.
    In int8, each head's codes are followed by their scales.
    `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], or only the queries in a layer that shares its KV.

    An operation returns its result. The tuned back ends make it in place where they can, in `add_to` or `qkv`.
    The reference never does, so that it can be differentiated.
    """

    name: str
    can_be_captured = True  # A CUDA graph can capture the operations, since none reads a value back from the device.
    launches_early = False  # A kernel may start while the one before it still runs.
    prefers_whole_prompts_eager = False  # Whole prompts have a faster attention, which a graph cannot hold.

    def variants(self, case: "Case") -> list[Variant]:
        """The ways in which this back end can run a case, with the likeliest to be fastest first."""
        return [Variant(self.name, getattr(self, case.operation))]

    def computing(self) -> AbstractContextManager[None]:
        """The context that a step's operations run in, which on a CPU sets the number of threads."""
        return nullcontext()

    def replayed(self, forward: Forward, like_hidden: Tensor, groups: int) -> Forward:
        """A faster `forward`, if the back end can record its calls and replay them. It may call only these kernels."""
        return forward

    def search_scales(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, weights: Tensor, importance: Tensor, format: WeightFormat
    ) -> None:
        scale_search.search(codes, scales, zeros, weights, importance, format)

    def quantise(self, weights: Tensor, format: WeightFormat, importance: Tensor) -> Quantised:
        """Quantises [outputs, inputs] weights for the least squared error, with each input weighted by `importance`."""
        if format.is_float:
            return (rounded_to_fp4 if format.is_fp4 else rounded_to_fp8)(weights, format)
        outputs, inputs = weights.shape
        columns = format.padded(inputs)
        if columns > inputs:
            weights = F.pad(weights, (0, columns - inputs))
            importance = F.pad(importance, (0, columns - inputs))
        codes = weights.new_empty(outputs, columns, dtype=torch.uint8)
        scales = weights.new_empty(outputs, columns // format.group, dtype=torch.float16)
        zeros = torch.empty_like(scales, dtype=torch.uint8)
        if not weights.is_meta:
            self.search_scales(codes, scales, zeros, weights.contiguous(), importance, format)
        return Quantised(codes, Scaling(format, scales, zeros, None, inputs, weights.dtype))

    def pack(self, weights: Tensor | Quantised, bias: Tensor | None = None, scale: float = 1.0) -> Matrix:
        """Prepares [outputs, inputs] weights for `linear` and `embed`, or [experts, outputs, inputs] for `experts`."""
        if isinstance(weights, Tensor):
            return Matrix(weights, bias, weights.shape[-2], scale)
        codes, scaling = weights
        packed = pack_codes(codes, scaling.format)
        return Matrix(packed, bias, codes.shape[-2], scale, scaling.mapped(Tensor.contiguous))

    def packing_to_copy(self) -> AbstractContextManager[None]:
        """A context for packing matrices that are copied elsewhere and dropped at once, so that memory is reused."""
        return nullcontext()

    def first_outputs(self, matrix: Matrix, outputs: int) -> Matrix:
        """A view of an unbiased matrix with only its first `outputs`."""
        return replace(matrix.mapped(lambda tensor: tensor[:outputs]), outputs=outputs)

    def copy_outputs(self, source: Matrix, outputs: Tensor, to: Matrix, places: Tensor) -> None:
        """Copies these `outputs` of `source` to those `places` of `to`. Both are unbiased, and in one format."""
        for whole, part in zip(source.by_output, to.by_output, strict=True):
            part[places] = whole[outputs]

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Looks up rows of a packed matrix, so that a tied head and embedding are one copy."""
        rows = F.embedding(tokens, table.weights)
        if table.scaling is None:
            return rows
        scaling = table.scaling.mapped(lambda tensor: F.embedding(tokens, tensor))
        return Quantised(unpack_codes(rows, scaling.format), scaling).dequantised().to(scaling.dtype).contiguous()

    def copy(self, x: Tensor, to: Tensor) -> None:
        """Copies `x` into the first rows of `to`, in a way that `replayed` can record."""
        to[: len(x)] = x

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        """add_to + gate(matrix(norm(x))): a matmul with what surrounds it, so that a back end can fuse as it likes.

        With quantised weights, a back end may round the activations to 8 bits, in spans of at most 64 within a row.
        """

    @abstractmethod
    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        """add_to + the mixture's output. The router logits are float32 [tokens, experts]."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        """`x` with the norm applied to as many columns as it has gains, from `first` on."""

    @abstractmethod
    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None = None, shares_kv: bool = False
    ) -> Tensor:
        """Normalises each head, rotates those of q and k, and writes k and v to their slots.

        `norms` has a row of gains for q, k and v in turn, or for only the first of them.
        Where v is not finite it becomes 0, and k becomes NaN. A masked key does no harm, but a masked value is still
        multiplied by 0, so it would spoil earlier positions, which other requests may share.
        """

    @abstractmethod
    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule) -> Attention:
        """Attention of each query over its request's cached KV, prepared once for all layers of a kind."""

    @abstractmethod
    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        """The recurrence's output, [tokens, value_heads * value_dim], from q, k, v and z, and from b and a.

        The recurrence starts from the cell of each request's first position, and writes the last two cells it reaches.
        """

    @abstractmethod
    def gated(self, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        """x * gate(gates), where `gates` has the shape of `x`, or is [tokens, 1] or [1]."""

    @abstractmethod
    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        """Penalises, in place, each token that a row has seen. Presence and frequency do not count the prompt."""

    @abstractmethod
    def mask(self, logits: Tensor, chosen: Tensor, masks: Tensor) -> None:
        """Sets to minus infinity, in place, the logit of each token whose bit is 0 in its row's mask.

        `masks` is int32 [masks, words], with token t at bit t % 32 of word t // 32. `chosen` is int32 [rows]: each
        row's mask, or -1 for none.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One int32 token for each row of float32 `logits`, which it may overwrite; or NO_TOKEN.

        `settings` is int32 [rows, 6]: the low and high words of a well-mixed noise key, top_k (0 for none), and the
        float32 bits of temperature (0 for greedy), top_p and min_p.
        """


def query_heads(qkv: Tensor, kv: Tensor, shares_kv: bool) -> int:
    return qkv.shape[1] // head_dim_of(kv) - (0 if shares_kv else 2 * kv.shape[2])


def gate_stride(gates: Tensor) -> int:
    """The elements between two tokens' gates."""
    return gates.stride(0) if gates.dim() == 2 else 0
