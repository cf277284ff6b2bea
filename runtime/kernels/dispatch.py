"""A back end that finds the case of each call, and passes the call on to what runs that case."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from runtime.kernels.cases import (
    ATTENTION_ROWS,
    DELTA_QUERIES,
    EXPERT_TOKENS,
    LOGITS_ROWS,
    MATMUL_ROWS,
    AttentionCase,
    Case,
    ColumnsNormCase,
    DeltaCase,
    ExpertsCase,
    GatingCase,
    Heads,
    LinearCase,
    MaskCase,
    MatrixShape,
    NormCase,
    PenaltiesCase,
    RopeCase,
    SampleCase,
    ScaleSearchCase,
    bucket,
)
from runtime.kernels.interface import (
    Attention,
    Batch,
    Cells,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Penalised,
    Rotary,
)
from runtime.kernels.quantised import WeightFormat


class DispatchingKernels(Kernels):
    @abstractmethod
    def operation_for(self, case: Case) -> Callable[..., Any]:
        """What runs a case. It takes the arguments of the case's method, all by position."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        rows = bucket(x.shape[0], LOGITS_ROWS if float_out else MATMUL_ROWS)
        shape = MatrixShape.of(matrix, x.shape[1])
        case = LinearCase(rows, x.dtype, shape, norm is not None, gate, add_to is not None, float_out)
        return self.operation_for(case)(x, matrix, norm, gate, add_to, float_out)

    def experts(self, x: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        case = ExpertsCase(
            tokens=bucket(x.shape[0], EXPERT_TOKENS),
            dtype=x.dtype,
            count=experts.router.outputs,
            chosen=experts.chosen,
            gate_up=MatrixShape.of(experts.gate_up, x.shape[1]),
            down=MatrixShape.of(experts.down, experts.gate_up.outputs // 2),
            gate=experts.gate,
            renormalise=experts.renormalise,
            adds=add_to is not None,
        )
        return self.operation_for(case)(x, experts, add_to)

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        return self.operation_for(NormCase(x.dtype, x.shape[1], add_to is not None))(x, norm, add_to)

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        return self.operation_for(ColumnsNormCase(x.dtype, x.shape[1], first, len(norm.gains)))(x, first, norm)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        case = RopeCase(Heads.of(qkv, kv), rotary.table.shape[1], norms is not None, rotary.query_scales is not None)
        return self.operation_for(case)(qkv, kv, batch, rotary, norms)

    def attention_for(
        self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, scale: float, window: int, causal: bool = True
    ) -> Attention:
        heads = Heads.of(like_qkv, like_kv)
        longest = batch.max_query_len
        sees_whole_prompts = causal and batch.all_from_start and longest <= (window or longest)
        rows = bucket(longest * heads.group, ATTENTION_ROWS)
        whole_prompts = sees_whole_prompts and self.prefers_whole_prompts_eager
        case = AttentionCase(rows, heads, scale, window, whole_prompts, causal)
        return self.operation_for(case)(batch, like_qkv, like_kv, scale, window, causal)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        queries = bucket(batch.max_query_len, DELTA_QUERIES)
        case = DeltaCase(queries, qkvz.dtype, rule.shape, cells.blocks.shape[1], cells.state_blocks, cells.log_blocks)
        return self.operation_for(case)(qkvz, ba, rule, cells, batch)

    def sigmoid_gated(self, x: Tensor, gates: Tensor) -> Tensor:
        return self.operation_for(GatingCase(x.dtype, x.shape[1], gates.shape[1]))(x, gates)

    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        self.operation_for(PenaltiesCase(logits.shape[1], penalised.tokens.shape[1]))(logits, penalised)

    def mask(self, logits: Tensor, chosen: Tensor, masks: Tensor) -> None:
        self.operation_for(MaskCase(logits.shape[1]))(logits, chosen, masks)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return self.operation_for(SampleCase(logits.shape[1]))(logits, settings)

    def search_scales(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, weights: Tensor, importance: Tensor, format: WeightFormat
    ) -> None:
        self.operation_for(ScaleSearchCase(weights.dtype, format))(codes, scales, zeros, weights, importance, format)
