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
    AttentionRule,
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

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        case = ExpertsCase(
            tokens=bucket(x.shape[0], EXPERT_TOKENS),
            dtype=x.dtype,
            count=router_logits.shape[1],
            routing=experts.routing,
            gate_up=MatrixShape.of(experts.gate_up, x.shape[1]),
            down=MatrixShape.of(experts.down, experts.activation.width(experts.gate_up.outputs)),
            activation=experts.activation,
            adds=add_to is not None,
            scales_weights=experts.weight_scales is not None,
        )
        return self.operation_for(case)(x, router_logits, experts, add_to)

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        case = NormCase(x.dtype, x.shape[1], add_to is not None, groups=x.shape[1] // norm.gains.shape[-1])
        return self.operation_for(case)(x, norm, add_to)

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        return self.operation_for(ColumnsNormCase(x.dtype, x.shape[1], first, len(norm.gains)))(x, first, norm)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None = None, shares_kv: bool = False
    ) -> Tensor:
        heads = Heads.of(qkv, kv, shares_kv)
        scales_queries = rotary.query_scales is not None
        case = RopeCase(heads, rotary.table.shape[1], len(norms.gains) if norms else 0, scales_queries, shares_kv)
        return self.operation_for(case)(qkv, kv, batch, rotary, norms, shares_kv)

    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule) -> Attention:
        heads = Heads.of(like_qkv, like_kv, rule.shares_kv)
        longest = batch.max_query_len
        is_plain = rule.causal and not (rule.has_sinks or rule.shares_kv)
        sees_whole_prompts = is_plain and batch.all_from_start and longest <= (rule.window or longest)
        rows = bucket(longest * heads.group, ATTENTION_ROWS)
        case = AttentionCase(rows, heads, rule, sees_whole_prompts and self.prefers_whole_prompts_eager)
        return self.operation_for(case)(batch, like_qkv, like_kv, rule)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        queries = bucket(batch.max_query_len, DELTA_QUERIES)
        case = DeltaCase(queries, qkvz.dtype, rule.shape, cells.blocks.shape[1], cells.state_blocks, cells.log_blocks)
        return self.operation_for(case)(qkvz, ba, rule, cells, batch)

    def gated(self, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        case = GatingCase(x.dtype, x.shape[1], gates.shape[1] if gates.dim() == 2 else 0, gate)
        return self.operation_for(case)(x, gates, gate)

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
