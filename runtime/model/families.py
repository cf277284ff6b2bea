"""The model families, as data. A family names the roles that it has, and so also says where its norms stand."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from runtime.kernels.interface import CONV_WIDTH, DeltaShape
from runtime.model.roles import (
    DENSE_ROLES,
    FEED_FORWARD_ROLES,
    KV_ROLES,
    LATENT_ROLES,
    MIXER_ROLES,
    PER_LAYER_ROLES,
    SHARED_EXPERT_ROLES,
)

Names = dict[str, str]
Settings = dict[str, Any]


class Family(NamedTuple):
    """How one `model_type` differs from Llama.

    `names` gives each role's stored name. Roles with the same name are stored as one tensor, in the order of
    `names`, and experts are stacked in one tensor unless the name has an {expert}.

    `settings` and `layer_settings` map transformers' config to the fields of `ModelConfig` and of `LayerKind`. `sizes`
    names the fields of that config which size the feed-forward and recurrent layers, and so must be positive.
    """

    names: Names
    settings: Callable[[Any], Settings] = lambda hf: {}
    layer_settings: Callable[[Any, int], Settings] = lambda hf, layer: {}
    sizes: tuple[str, ...] = ("intermediate_size",)
    dtype_name: str = "float32"  # for a config that names none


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
_NORMS_ACROSS_HEADS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_OLMO = _ATTENTION | _MLP | _POST_NORMS | _NORMS_ACROSS_HEADS
_GEMMA = _LLAMA | _HEAD_NORMS | _POST_NORMS | {"feed_forward_norm": "pre_feedforward_layernorm"}
_DELTA = (
    dict.fromkeys(("delta_q", "delta_k", "delta_v"), "linear_attn.in_proj_qkv")
    | dict.fromkeys(("delta_q_conv", "delta_k_conv", "delta_v_conv"), "linear_attn.conv1d")
    | {f"delta_{name}": f"linear_attn.in_proj_{name}" for name in "zba"}
    | {"delta_log_rates": "linear_attn.A_log", "delta_step_biases": "linear_attn.dt_bias"}
    | {"delta_norm": "linear_attn.norm", "delta_out": "linear_attn.out_proj"}
)
_QWEN3_5 = {"gated_q" if role == "q" else role: name for role, name in _LLAMA.items()} | _HEAD_NORMS | _DELTA


def _experts_named(router: str, gate: str, up: str, down: str) -> Names:
    return {"router": router, "expert_gate": gate, "expert_up": up, "expert_down": down}


def _stacked_experts(router: str, block: str) -> Names:
    gate_up = f"{block}.gate_up_proj"
    return _experts_named(router, gate_up, gate_up, f"{block}.down_proj")


def _shared_expert(block: str) -> Names:
    return {f"shared_{role}": f"{block}.{role}_proj" for role in DENSE_ROLES}


def _mamba_named(block: str) -> Names:
    """Mamba-2 stores its z, x, B, C and dt as one matrix, in that order. `DeltaRule` calls them z, v, k, q and a."""
    others = {"log_rates": "A_log", "step_biases": "dt_bias", "skips": "D", "group_norm": "norm", "out": "out_proj"}
    return (
        {f"delta_{part}": f"{block}.in_proj" for part in "zvkqa"}
        | {f"delta_{part}_conv": f"{block}.conv1d" for part in "vkq"}
        | {f"delta_{role}": f"{block}.{name}" for role, name in others.items()}
    )


_QWEN_EXPERTS = _experts_named(
    router="mlp.gate",
    gate="mlp.experts.{expert}.gate_proj",
    up="mlp.experts.{expert}.up_proj",
    down="mlp.experts.{expert}.down_proj",
)
_MIXTRAL_EXPERTS = _experts_named(
    router="block_sparse_moe.gate",
    gate="block_sparse_moe.experts.{expert}.w1",
    up="block_sparse_moe.experts.{expert}.w3",
    down="block_sparse_moe.experts.{expert}.w2",
)
_GRANITE_EXPERTS = _experts_named(
    router="block_sparse_moe.router.layer",
    gate="block_sparse_moe.input_linear",
    up="block_sparse_moe.input_linear",
    down="block_sparse_moe.output_linear",
)
_GRANITE_MLP = {"gate": "shared_mlp.input_linear", "up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}
_GRANITE_4 = (
    _LLAMA
    | _mamba_named("mamba")
    | _GRANITE_EXPERTS
    | _GRANITE_MLP
    | {f"shared_{role}": name for role, name in _GRANITE_MLP.items()}
)
_NEMOTRON = (
    dict.fromkeys(("attention_norm", "feed_forward_norm"), "norm")
    | {role: name.replace("self_attn", "mixer") for role, name in _ATTENTION.items()}
    | _mamba_named("mixer")
    | {role: f"mixer.{role}_proj" for role in ("up", "down")}
    | {f"expert_{role}": f"mixer.experts.{{expert}}.{role}_proj" for role in ("up", "down")}
    | {f"shared_{role}": f"mixer.shared_experts.{role}_proj" for role in ("up", "down")}
    | {"router": "mixer.gate", "router_score_biases": "mixer.gate.e_score_correction_bias"}
    | {"latent_in": "mixer.fc1_latent_proj", "latent_out": "mixer.fc2_latent_proj"}
)
_GEMMA_4 = (
    _GEMMA
    | _stacked_experts("router.proj", "experts")
    | _shared_expert("mlp")
    | {"router_norm": "router.scale", "router_weight_scales": "router.per_expert_scale"}
    | {"shared_norm": "pre_feedforward_layernorm", "shared_post_norm": "post_feedforward_layernorm_1"}
    | {"expert_norm": "pre_feedforward_layernorm_2", "expert_post_norm": "post_feedforward_layernorm_2"}
    | {"per_layer_gate": "per_layer_input_gate", "per_layer_out": "per_layer_projection"}
    | {"per_layer_post_norm": "post_per_layer_input_norm", "stream_scale": "layer_scalar"}
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "num_experts_per_tok")
_DELTA_SIZES = (
    "linear_conv_kernel_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim",
)  # fmt: skip
_GRANITE_MAMBA_SIZES = ("mamba_d_conv", "mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head")
_NEMOTRON_MAMBA_SIZES = ("conv_kernel", "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
_GROUPED_EXPERT_SIZES = ("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group")


def _biases(hf: Any) -> Settings:
    attention = list(_ATTENTION) if hf.attention_bias else []
    return {"biased": attention + (list(_MLP) if getattr(hf, "mlp_bias", False) else [])}


def _window(hf: Any, layer: int) -> Settings:
    """Without `layer_types`, every layer has the model's sliding window."""
    layer_types = getattr(hf, "layer_types", None)
    slides = not layer_types or layer_types[layer] == "sliding_attention"
    return {"window": hf.sliding_window or 0} if slides else {}


def _window_and_its_rope(hf: Any, layer: int) -> Settings:
    return _window(hf, layer) | {"rope": hf.rope_parameters[hf.layer_types[layer]]}


def _experts(hf: Any, expert_size: int) -> Settings:
    return {"experts": hf.num_local_experts, "chosen_experts": hf.num_experts_per_tok, "expert_size": expert_size}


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
    has_rope = hf.no_rope_layers[layer]  # Despite its name, this list has a 1 for each layer with RoPE.
    return _window(hf, layer) | ({} if has_rope else {"rope": None})


def _qwen3_moe_layer(hf: Any, layer: int) -> Settings:
    is_dense = layer in hf.mlp_only_layers or (layer + 1) % hf.decoder_sparse_step != 0
    return _window(hf, layer) | {"sparse": not is_dense}


def _recurrence(hf: Any, fields: tuple[str, ...], activation: str, is_mamba: bool = False) -> Settings:
    """`fields` names the convolution's width, and then the sizes of `DeltaShape`."""
    conv_width, key_heads, value_heads, key_dim, value_dim = (getattr(hf, name) for name in fields)
    if conv_width > CONV_WIDTH:
        raise ValueError(f"{fields[0]} must be at most {CONV_WIDTH}, not {conv_width}")
    if value_heads % key_heads:
        raise ValueError(f"{fields[2]} must be a multiple of {fields[1]}")
    if activation not in ("silu", "swish"):
        raise ValueError(f"a recurrent layer's activation must be silu, not {activation!r}")
    return {"delta": DeltaShape(key_heads, value_heads, key_dim, value_dim, is_mamba), "conv_width": conv_width}


def _qwen3_5(hf: Any) -> Settings:
    if hf.attention_bias:
        raise ValueError("attention_bias is not supported beside gated attention")
    return _recurrence(hf, _DELTA_SIZES, hf.hidden_act) | {"gain_offset": 1.0}


def _qwen3_5_moe(hf: Any) -> Settings:
    experts = {"experts": hf.num_experts, "chosen_experts": hf.num_experts_per_tok}
    sizes = {"expert_size": hf.moe_intermediate_size, "shared_expert_size": hf.shared_expert_intermediate_size}
    return _qwen3_5(hf) | experts | sizes


def _hybrid_layer(hf: Any, layer: int) -> Settings:
    return {"recurrent": {"linear_attention": True, "full_attention": False}[hf.layer_types[layer]]}


def _mamba(hf: Any, fields: tuple[str, ...], activation: str) -> Settings:
    if "linear_attention" not in hf.layer_types:
        return {}
    least, most = hf.time_step_limit or (0, math.inf)
    return _recurrence(hf, fields, activation, is_mamba=True) | {"least_step": float(least), "most_step": float(most)}


def _mamba_biases(of_projections: bool, of_convolution: bool) -> list[str]:
    projections = ["delta_q", "delta_k", "delta_v", "delta_z", "delta_a", "delta_out"] if of_projections else []
    convolutions = ["delta_q_conv", "delta_k_conv", "delta_v_conv"] if of_convolution else []
    return projections + convolutions


def _granite_4(hf: Any) -> Settings:
    settings = _granite(hf) | _mamba(hf, _GRANITE_MAMBA_SIZES, hf.hidden_act)
    settings["biased"] += _mamba_biases(hf.mamba_proj_bias, hf.mamba_conv_bias)
    if not hf.num_local_experts:
        return settings | {"intermediate_size": hf.shared_intermediate_size}
    return settings | _experts(hf, hf.intermediate_size) | {"shared_expert_size": hf.shared_intermediate_size}


def _granite_4_layer(hf: Any, layer: int) -> Settings:
    return _hybrid_layer(hf, layer) | ({} if hf.position_embedding_type == "rope" else {"rope": None})


def _grouped_experts(hf: Any, shared_size: int) -> Settings:
    return _experts(hf, hf.moe_intermediate_size) | {
        "renormalise": hf.norm_topk_prob,
        "expert_groups": hf.n_group,
        "chosen_groups": hf.topk_group,
        "routed_scale": float(hf.routed_scaling_factor),
        "shared_expert_size": shared_size,
    }


def _nemotron(hf: Any) -> Settings:
    feed_forwards = ["up", "down", "shared_up", "shared_down", *LATENT_ROLES] if hf.mlp_bias else []
    settings = _mamba(hf, _NEMOTRON_MAMBA_SIZES, hf.mamba_hidden_act) | {
        "biased": feed_forwards + _mamba_biases(hf.use_bias, hf.use_conv_bias),
        "activation": hf.mlp_hidden_act,
        "norm_eps": hf.layer_norm_epsilon,
    }
    if "moe" not in hf.layer_types:
        return settings
    latent = {"latent_size": hf.moe_latent_size or 0}
    return settings | _grouped_experts(hf, hf.moe_shared_expert_intermediate_size) | latent


def _nemotron_layer(hf: Any, layer: int) -> Settings:
    """A layer has one branch: Mamba-2, attention, an MLP or experts."""
    kind = hf.layer_types[layer]
    other_branch = MIXER_ROLES if kind in ("mlp", "moe") else FEED_FORWARD_ROLES
    lacks = other_branch + (() if hf.moe_latent_size else LATENT_ROLES)
    return {"rope": None, "recurrent": kind == "linear_attention", "sparse": kind == "moe", "lacks": lacks}


def _glm(hf: Any) -> Settings:
    biases = {"biased": ["q", "k", "v"] if hf.attention_bias else []}
    return biases | _grouped_experts(hf, hf.moe_intermediate_size * hf.n_shared_experts)


def _glm_layer(hf: Any, layer: int) -> Settings:
    lacks = [] if hf.use_qk_norm else list(_HEAD_NORMS)
    if not hf.n_shared_experts:
        lacks += SHARED_EXPERT_ROLES
    return {"sparse": layer >= hf.first_k_dense_replace, "lacks": tuple(lacks)}


def _gpt_oss(hf: Any) -> Settings:
    return _experts(hf, hf.intermediate_size) | {
        "biased": [*_biases(hf)["biased"], "router", "expert_gate", "expert_up", "expert_down"],
        "interleaves_experts": True,
        "transposes_experts": True,
        "swiglu_limit": float(hf.swiglu_limit),
        "swiglu_alpha": float(hf.swiglu_alpha),
    }


def _gemma_4(hf: Any) -> Settings:
    if hf.use_bidirectional_attention == "all":  # With "vision", only an image's tokens see later ones.
        raise ValueError("use_bidirectional_attention is not supported")
    if hf.num_kv_shared_layers >= hf.num_hidden_layers:
        raise ValueError("num_kv_shared_layers must leave some layers with KV of their own")
    if hf.hidden_size_per_layer_input and hf.vocab_size_per_layer_input < hf.vocab_size:
        raise ValueError("vocab_size_per_layer_input must cover vocab_size")
    settings = _biases(hf) | {
        "activation": hf.hidden_activation,
        "embedding_scale": hf.hidden_size**0.5,
        "attention_scale": 1.0,
        "logit_cap": hf.final_logit_softcapping or 0.0,
        "normalises_values": True,
        "overflows_float16": True,
        "per_layer_size": hf.hidden_size_per_layer_input or 0,
        "per_layer_vocab_size": hf.vocab_size_per_layer_input,
    }
    if not hf.enable_moe_block:
        return settings
    sizes = {"expert_size": hf.moe_intermediate_size, "shared_expert_size": hf.intermediate_size}
    return settings | sizes | {"experts": hf.num_experts, "chosen_experts": hf.top_k_experts}


def _gemma_4_layer(hf: Any, layer: int) -> Settings:
    own = hf.per_layer_config[layer]
    settings = _window_and_its_rope(hf, layer)
    sizes = {"head_dim": own.head_dim, "kv_heads": own.num_key_value_heads}
    lacks = [] if hf.hidden_size_per_layer_input else list(PER_LAYER_ROLES)
    if hf.enable_moe_block:  # The routed and the shared experts each have a norm of their own.
        lacks.append("feed_forward_norm")
    if hf.attention_k_eq_v and hf.layer_types[layer] == "full_attention":
        lacks.append("v")
    with_own_kv = hf.layer_types[: hf.num_hidden_layers - hf.num_kv_shared_layers]
    if layer >= len(with_own_kv):  # The layer reads the KV of the last one of its type that has any.
        alike = [earlier for earlier, kind in enumerate(with_own_kv) if kind == hf.layer_types[layer]]
        settings["kv_from"] = alike[-1]
        lacks += KV_ROLES
        if hf.use_double_wide_mlp:
            sizes["shared_expert_size" if hf.enable_moe_block else "intermediate_size"] = 2 * hf.intermediate_size
    return settings | {"sizes": sizes, "lacks": tuple(lacks)}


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
    "gemma3_text": Family(_GEMMA, _gemma, _window_and_its_rope),
    "gemma4_text": Family(
        _GEMMA_4,
        _gemma_4,
        _gemma_4_layer,
        sizes=("intermediate_size", "global_head_dim", "num_global_key_value_heads", "top_k_experts", "num_experts"),
    ),
    "phi3": Family(
        _LLAMA | dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        layer_settings=_window,
    ),
    "granitemoe": Family(
        _LLAMA | _GRANITE_EXPERTS,
        lambda hf: _granite(hf) | _experts(hf, hf.intermediate_size),
        sizes=("intermediate_size", *_EXPERT_COUNTS),
    ),
    "mixtral": Family(
        _LLAMA | _MIXTRAL_EXPERTS,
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
        _QWEN3_5 | _QWEN_EXPERTS | _shared_expert("mlp.shared_expert") | {"shared_router": "mlp.shared_expert_gate"},
        _qwen3_5_moe,
        _hybrid_layer,
        sizes=("moe_intermediate_size", "shared_expert_intermediate_size", *_EXPERT_COUNTS, *_DELTA_SIZES),
    ),
    "qwen3_vl_text": Family(_LLAMA | _HEAD_NORMS, _biases),
    "qwen3_vl_moe_text": Family(
        _LLAMA | _HEAD_NORMS | _stacked_experts("mlp.gate", "mlp.experts"),
        lambda hf: _biases(hf) | _experts(hf, hf.moe_intermediate_size),
        _qwen3_moe_layer,
        sizes=("moe_intermediate_size", "decoder_sparse_step", *_EXPERT_COUNTS),
    ),
    "granitemoehybrid": Family(
        _GRANITE_4,
        _granite_4,
        _granite_4_layer,
        # mamba_d_head is left out, since it may be "auto".
        sizes=("intermediate_size", "shared_intermediate_size", *_GRANITE_MAMBA_SIZES[:-1]),
    ),
    "nemotron_h": Family(
        _NEMOTRON,
        _nemotron,
        _nemotron_layer,
        sizes=("intermediate_size", *_NEMOTRON_MAMBA_SIZES, *_GROUPED_EXPERT_SIZES),
    ),
    "glm4_moe": Family(
        _LLAMA
        | _HEAD_NORMS
        | _QWEN_EXPERTS
        | _shared_expert("mlp.shared_experts")
        | {"router_score_biases": "mlp.gate.e_score_correction_bias"},
        _glm,
        _glm_layer,
        sizes=("intermediate_size", *_GROUPED_EXPERT_SIZES),
    ),
    "minimax_m2": Family(
        _LLAMA
        | _NORMS_ACROSS_HEADS
        | _MIXTRAL_EXPERTS
        | {"router_score_biases": "block_sparse_moe.e_score_correction_bias"},
        lambda hf: _experts(hf, hf.intermediate_size),
        sizes=("intermediate_size", *_EXPERT_COUNTS),
        dtype_name="bfloat16",
    ),
    "gpt_oss": Family(
        _LLAMA | _stacked_experts("mlp.router", "mlp.experts") | {"sinks": "self_attn.sinks"},
        _gpt_oss,
        _window,
        sizes=("intermediate_size", *_EXPERT_COUNTS),
        dtype_name="bfloat16",
    ),
}

# transformers holds experts stacked and renames their routers, and may save them so. Quantisers store them one by one.
_EXPERT_BLOCKS = ("mlp.experts", "block_sparse_moe.experts", "mixer.experts", "moe.experts", "experts")
_EXPERT_TENSORS = {
    "expert_gate": ("gate_up_proj", "{expert}.gate_proj"),
    "expert_up": ("gate_up_proj", "up_proj", "{expert}.up_proj"),
    "expert_down": ("down_proj", "{expert}.down_proj"),
}
# These are the names, by role, that a checkpoint may have in place of its family's.
OTHER_NAMES = {
    "router": ["mlp.gate", *(f"block_sparse_moe.{name}" for name in ("gate", "router", "router.layer"))],
    "router_score_biases": ["mlp.e_score_correction_bias"],
    **{
        role: [f"{block}.{name}" for block in _EXPERT_BLOCKS for name in names]
        for role, names in _EXPERT_TENSORS.items()
    },
}
