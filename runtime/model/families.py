"""The model families, as data. Loading, sharding, byte counts and training all read these tables.

A role is a tensor's part in a layer. A family names the roles that it has, and so also says where its norms stand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

# Each role's shape, as names of sizes. Tensor parallelism divides every size but these.
UNDIVIDED_SIZES = ("hidden", "head", "experts")
SHAPES = {
    "attention_norm": ("hidden",),
    "q": ("queries", "hidden"),
    "k": ("keys", "hidden"),
    "v": ("keys", "hidden"),
    "q_head_norm": ("head",),
    "k_head_norm": ("head",),
    "q_norm": ("queries",),  # across all heads
    "k_norm": ("keys",),
    "attention_out": ("hidden", "queries"),
    "attention_post_norm": ("hidden",),  # of the branch, before it joins the residual stream
    "feed_forward_norm": ("hidden",),
    "feed_forward_post_norm": ("hidden",),
    "gate": ("inner", "hidden"),
    "up": ("inner", "hidden"),
    "down": ("hidden", "inner"),
    "router": ("experts", "hidden"),
    "expert_gate": ("expert_inner", "hidden"),
    "expert_up": ("expert_inner", "hidden"),
    "expert_down": ("hidden", "expert_inner"),
}
DENSE_ROLES = ("gate", "up", "down")
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")

Names = dict[str, str]
Settings = dict[str, Any]


class Family(NamedTuple):
    """Roles with the same name are stored as one tensor, row after row. So are experts, unless it has an {expert}.

    `settings` maps transformers' config to the fields of `ModelConfig` and `LayerKind` that differ from Llama's.
    """

    names: Names
    settings: Callable[[Any], Settings] = lambda hf: {}
    layer_settings: Callable[[Any, int], Settings] = lambda hf, layer: {}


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


def expert_names(router: str, gate: str, up: str, down: str) -> Names:
    return {"router": router, "expert_gate": gate, "expert_up": up, "expert_down": down}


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
    }


def _smollm3_layer(hf: Any, layer: int) -> Settings:
    return _window(hf, layer) | ({} if hf.no_rope_layers[layer] else {"rope": None})


def _qwen3_moe_layer(hf: Any, layer: int) -> Settings:
    is_dense = layer in hf.mlp_only_layers or (layer + 1) % hf.decoder_sparse_step
    return _window(hf, layer) | {"sparse": not is_dense}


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
    ),
    "mixtral": Family(
        _LLAMA | expert_names("block_sparse_moe.gate", *(f"block_sparse_moe.experts.{{expert}}.w{n}" for n in "132")),
        lambda hf: _experts(hf, hf.intermediate_size),
        _window,
    ),
    "qwen3_moe": Family(
        _LLAMA | _HEAD_NORMS | expert_names("mlp.gate", *(f"mlp.experts.{{expert}}.{n}_proj" for n in DENSE_ROLES)),
        lambda hf: _biases(hf) | _experts(hf, hf.moe_intermediate_size) | {"renormalise": hf.norm_topk_prob},
        _qwen3_moe_layer,
    ),
}
