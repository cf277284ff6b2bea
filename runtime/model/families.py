"""The model families, as data. Loading, sharding, byte counts and training all read these tables.

A role is a tensor's part in a layer. A family names the roles that it has, and so also says where its norms stand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from runtime.kernels.interface import CONV_WIDTH, DeltaShape

UNDIVIDED_SIZES = ("hidden", "head", "experts", "delta_head", "conv", "one")  # Tensor parallelism divides all others.
# Each role's shape is written in the names of `ModelConfig.sizes`.
SHAPES = {
    "attention_norm": ("hidden",),
    "q": ("queries", "hidden"),
    "gated_q": ("gated_queries", "hidden"),  # each head's query, then a gate for its output
    "k": ("keys", "hidden"),
    "v": ("keys", "hidden"),
    "q_head_norm": ("head",),
    "k_head_norm": ("head",),
    "q_norm": ("queries",),  # a norm over all heads at once
    "k_norm": ("keys",),
    "attention_out": ("hidden", "queries"),
    "delta_q": ("delta_keys", "hidden"),
    "delta_k": ("delta_keys", "hidden"),
    "delta_v": ("delta_values", "hidden"),
    "delta_z": ("delta_values", "hidden"),
    "delta_b": ("delta_heads", "hidden"),
    "delta_a": ("delta_heads", "hidden"),
    "delta_q_conv": ("delta_keys", "one", "conv"),
    "delta_k_conv": ("delta_keys", "one", "conv"),
    "delta_v_conv": ("delta_values", "one", "conv"),
    "delta_log_rates": ("delta_heads",),
    "delta_step_biases": ("delta_heads",),
    "delta_norm": ("delta_head",),
    "delta_out": ("hidden", "delta_values"),
    "attention_post_norm": ("hidden",),  # the norm of a branch's output, before it joins the residual stream
    "feed_forward_norm": ("hidden",),
    "feed_forward_post_norm": ("hidden",),
    "gate": ("inner", "hidden"),
    "up": ("inner", "hidden"),
    "down": ("hidden", "inner"),
    "router": ("experts", "hidden"),
    "expert_gate": ("expert_inner", "hidden"),
    "expert_up": ("expert_inner", "hidden"),
    "expert_down": ("hidden", "expert_inner"),
    "shared_gate": ("shared_inner", "hidden"),  # The shared expert is one that every token takes.
    "shared_up": ("shared_inner", "hidden"),
    "shared_down": ("hidden", "shared_inner"),
    "shared_router": ("one", "hidden"),
}
ATTENTION_ROLES = ("q", "gated_q", "k", "v", "q_head_norm", "k_head_norm", "q_norm", "k_norm", "attention_out")
DELTA_ROLES = tuple(role for role in SHAPES if role.startswith("delta_"))
DENSE_ROLES = ("gate", "up", "down")
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
SPARSE_ROLES = ("router", *EXPERT_ROLES, "shared_gate", "shared_up", "shared_down", "shared_router")
# The roles in each tuple are fused into one matmul, so they share a format. The matrices that are not listed, routers
# and a delta layer's gates, are small and sensitive, and keep floats.
QUANTISED_MATMULS = (
    ("q", "k", "v"), ("attention_out",), ("gate", "up"), ("down",), ("expert_gate", "expert_up"), ("expert_down",),
    ("gated_q", "k", "v"), ("delta_q", "delta_k", "delta_v", "delta_z"), ("delta_out",),
    ("shared_gate", "shared_up"), ("shared_down",),
)  # fmt: skip

Names = dict[str, str]
Settings = dict[str, Any]


class Family(NamedTuple):
    """How one `model_type` differs from Llama.

    `names` gives each role's stored name. Roles with the same name are stored as one tensor, row after row, and experts
    are stacked in one tensor unless the name has an {expert}.

    `settings` and `layer_settings` map transformers' config to the fields of `ModelConfig` and of `LayerKind`. `sizes`
    names the fields of that config which size the feed-forward and recurrent layers, and so must be positive.
    """

    names: Names
    settings: Callable[[Any], Settings] = lambda hf: {}
    layer_settings: Callable[[Any, int], Settings] = lambda hf, layer: {}
    sizes: tuple[str, ...] = ("intermediate_size",)


_ATTENTION = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
}
_MLP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
_PRE_NORMS = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_POST_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "feed_forward_post_norm": "post_feedforward_layernorm",
}
_HEAD_NORMS = {"q_head_norm": "self_attn.q_norm", "k_head_norm": "self_attn.k_norm"}
_LLAMA = _ATTENTION | _MLP | _PRE_NORMS
_OLMO = _ATTENTION | _MLP | _POST_NORMS | {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_DELTA = (
    dict.fromkeys(("delta_q", "delta_k", "delta_v"), "linear_attn.in_proj_qkv")
    | dict.fromkeys(("delta_q_conv", "delta_k_conv", "delta_v_conv"), "linear_attn.conv1d")
    | {f"delta_{name}": f"linear_attn.in_proj_{name}" for name in "zba"}
    | {"delta_log_rates": "linear_attn.A_log", "delta_step_biases": "linear_attn.dt_bias"}
    | {"delta_norm": "linear_attn.norm", "delta_out": "linear_attn.out_proj"}
)
_QWEN3_5 = {"gated_q" if role == "q" else role: name for role, name in _LLAMA.items()} | _HEAD_NORMS | _DELTA
_SHARED_EXPERT = {f"shared_{role}": f"mlp.shared_expert.{role}_proj" for role in DENSE_ROLES}


def expert_names(router: str, gate: str, up: str, down: str) -> Names:
    return {"router": router, "expert_gate": gate, "expert_up": up, "expert_down": down}


_QWEN_EXPERTS = expert_names("mlp.gate", *(f"mlp.experts.{{expert}}.{role}_proj" for role in DENSE_ROLES))
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "num_experts_per_tok")
_DELTA_SIZES = (
    "linear_conv_kernel_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim",
)  # fmt: skip


def _biases(hf: Any) -> Settings:
    attention = list(_ATTENTION) if hf.attention_bias else []
    return {"biased": attention + (list(_MLP) if getattr(hf, "mlp_bias", False) else [])}


def _window(hf: Any, layer: int) -> Settings:
    kinds = getattr(hf, "layer_types", None)
    return {"window": hf.sliding_window or 0} if not kinds or kinds[layer] == "sliding_attention" else {}


def _window_and_its_rope(hf: Any, layer: int) -> Settings:
    return _window(hf, layer) | {"rope": hf.rope_parameters[hf.layer_types[layer]]}


def _experts(hf: Any, inner: int) -> Settings:
    return {"experts": hf.num_local_experts, "chosen_experts": hf.num_experts_per_tok, "expert_size": inner}


def _granite(hf: Any) -> Settings:
    return _biases(hf) | {
        "embedding_scale": hf.embedding_multiplier,
        "attention_scale": hf.attention_multiplier,
        "residual_scale": hf.residual_multiplier,
        "logit_scale": 1 / hf.logits_scaling,
    }


def _gemma(hf: Any) -> Settings:
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(hf, name):
            raise ValueError(f"{name} is not supported")
    return _biases(hf) | {
        "activation": hf.hidden_activation,
        "embedding_scale": hf.hidden_size**0.5,
        "attention_scale": hf.query_pre_attn_scalar**-0.5,
        "gain_offset": 1.0,
        "overflows_float16": True,
    }


def _smollm3_layer(hf: Any, layer: int) -> Settings:
    return _window(hf, layer) | ({} if hf.no_rope_layers[layer] else {"rope": None})


def _qwen3_moe_layer(hf: Any, layer: int) -> Settings:
    is_dense = layer in hf.mlp_only_layers or (layer + 1) % hf.decoder_sparse_step
    return _window(hf, layer) | {"sparse": not is_dense}


def _qwen3_5(hf: Any) -> Settings:
    heads = hf.linear_num_key_heads, hf.linear_num_value_heads
    if hf.attention_bias:
        raise ValueError("attention_bias is not supported beside gated attention")
    if hf.linear_conv_kernel_dim > CONV_WIDTH:
        raise ValueError(f"linear_conv_kernel_dim must be at most {CONV_WIDTH}, not {hf.linear_conv_kernel_dim}")
    if heads[1] % heads[0]:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if hf.hidden_act not in ("silu", "swish"):
        raise ValueError(f"a gated delta layer's activation must be silu, not {hf.hidden_act!r}")
    shape = DeltaShape(*heads, hf.linear_key_head_dim, hf.linear_value_head_dim)
    return {"delta": shape, "conv_width": hf.linear_conv_kernel_dim, "gain_offset": 1.0}


def _qwen3_5_moe(hf: Any) -> Settings:
    experts = {"experts": hf.num_experts, "chosen_experts": hf.num_experts_per_tok}
    sizes = {"expert_size": hf.moe_intermediate_size, "shared_expert_size": hf.shared_expert_intermediate_size}
    return _qwen3_5(hf) | experts | sizes


def _hybrid_layer(hf: Any, layer: int) -> Settings:
    return {"recurrent": {"linear_attention": True, "full_attention": False}[hf.layer_types[layer]]}


FAMILIES = {
    "llama": Family(_LLAMA, _biases),
    "mistral": Family(_LLAMA, layer_settings=_window),
    "ministral": Family(_LLAMA, layer_settings=_window),
    "ministral3": Family(_LLAMA, layer_settings=_window),
    "qwen2": Family(_LLAMA, lambda hf: {"biased": ["q", "k", "v"]}, _window),
    "qwen3": Family(_LLAMA | _HEAD_NORMS, _biases, _window),
    "smollm3": Family(_LLAMA, _biases, _smollm3_layer),
    "olmo2": Family(_OLMO, _biases),
    "olmo3": Family(_OLMO, _biases, _window_and_its_rope),
    "granite": Family(_LLAMA, _granite),
    "gemma3_text": Family(
        _LLAMA | _HEAD_NORMS | _POST_NORMS | {"feed_forward_norm": "pre_feedforward_layernorm"},
        _gemma,
        _window_and_its_rope,
    ),
    "phi3": Family(
        _LLAMA | dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        layer_settings=_window,
    ),
    "granitemoe": Family(
        _LLAMA
        | expert_names(
            *(f"block_sparse_moe.{name}" for name in ("router.layer", "input_linear", "input_linear", "output_linear"))
        ),
        lambda hf: _granite(hf) | _experts(hf, hf.intermediate_size),
        sizes=("intermediate_size", *_EXPERT_COUNTS),
    ),
    "mixtral": Family(
        _LLAMA | expert_names("block_sparse_moe.gate", *(f"block_sparse_moe.experts.{{expert}}.w{n}" for n in "132")),
        lambda hf: _experts(hf, hf.intermediate_size),
        _window,
        sizes=("intermediate_size", *_EXPERT_COUNTS),
    ),
    "qwen3_moe": Family(
        _LLAMA | _HEAD_NORMS | _QWEN_EXPERTS,
        lambda hf: _biases(hf) | _experts(hf, hf.moe_intermediate_size) | {"renormalise": hf.norm_topk_prob},
        _qwen3_moe_layer,
        sizes=("moe_intermediate_size", "decoder_sparse_step", *_EXPERT_COUNTS),
    ),
    "qwen3_5_text": Family(_QWEN3_5, _qwen3_5, _hybrid_layer, sizes=("intermediate_size", *_DELTA_SIZES)),
    "qwen3_5_moe_text": Family(
        _QWEN3_5 | _QWEN_EXPERTS | _SHARED_EXPERT | {"shared_router": "mlp.shared_expert_gate"},
        _qwen3_5_moe,
        _hybrid_layer,
        sizes=("moe_intermediate_size", "shared_expert_intermediate_size", *_EXPERT_COUNTS, *_DELTA_SIZES),
    ),
}
