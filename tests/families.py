"""A tiny checkpoint of every family, with all that is particular to it turned on. Windows are short."""

WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
TWO_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": YARN}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
HYBRID = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
GEMMA_4 = {
    "family": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 258,
}
GROUPED_EXPERTS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED_EXPERTS |= {"moe_intermediate_size": 24, "routed_scaling_factor": 1.5}
VL_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}

FAMILIES = {
    "llama": {"family": "llama"},
    "mistral": {"family": "mistral", "sliding_window": 11, "head_dim": 24},
    "ministral": {"family": "ministral", "head_dim": 16, **WINDOWS},
    "ministral 3": {
        "family": "ministral3",
        "head_dim": 16,
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen2": {"family": "qwen2", "use_sliding_window": True, **WINDOWS},
    "qwen3": {"family": "qwen3", "head_dim": 16, "attention_bias": True},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2},
    "olmo 2": {"family": "olmo2"},
    "olmo 3": {"family": "olmo3", "rope_parameters": TWO_ROPES, **WINDOWS},
    "granite": {"family": "granite", "tie_word_embeddings": True, "mlp_bias": True, **GRANITE},
    "gemma 3": {
        "family": "gemma3_text",
        "head_dim": 32,
        "query_pre_attn_scalar": 50,
        "rope_parameters": TWO_ROPES,
        **WINDOWS,
    },
    "phi-3": {"family": "phi3", "sliding_window": 11},
    "phi-4": {"family": "phi3", "original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
    "granite moe": {"family": "granitemoe", "intermediate_size": 40, **GRANITE, **EXPERTS},
    "mixtral": {"family": "mixtral", "sliding_window": 11, "intermediate_size": 40, **EXPERTS},
    "qwen3 moe": {"family": "qwen3_moe", "moe_intermediate_size": 24, "mlp_only_layers": [1], **EXPERTS},
    "qwen3.5": {"family": "qwen3_5_text", "tie_word_embeddings": True, **HYBRID},
    "qwen3.5 moe": {
        "family": "qwen3_5_moe_text",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
        "linear_conv_kernel_dim": 3,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        **HYBRID,
    },
    "gemma 4": GEMMA_4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
    },
    "gemma 4 moe": GEMMA_4
    | {
        "layer_types": WINDOWS["layer_types"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 64,  # As in the published ones, the second matrix is square.
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
        **WINDOWS,
        **EXPERTS,
    },
    "granite 4": {
        "family": "granitemoehybrid",
        "layer_types": ["mamba", "attention", "mamba", "mamba"],
        "mamba_n_heads": 8,
        "mamba_d_state": 12,
        "mamba_proj_bias": True,
        "time_step_limit": [0.9, 1.6],
        "intermediate_size": 24,
        "shared_intermediate_size": 40,
        **GRANITE,
        **EXPERTS,
    },
    "granite 4 dense": {
        "family": "granitemoehybrid",
        "layer_types": ["attention"] * 4,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 40,
        **GRANITE,
    },
    "nemotron-h": {
        "family": "nemotron_h",
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M*E-ME",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 12,
        "conv_kernel": 3,
        "mlp_bias": True,
        "moe_shared_expert_intermediate_size": 40,
        "moe_latent_size": 32,
        "norm_topk_prob": False,
        **GROUPED_EXPERTS,
    },
    "glm-4.5": {"family": "glm4_moe", "head_dim": 24, "use_qk_norm": True, "attention_bias": True, **GROUPED_EXPERTS},
    "minimax-m2": {"family": "minimax_m2", "head_dim": 16, "rotary_dim": 8, "intermediate_size": 40, **EXPERTS},
    "qwen3-vl": {"family": "qwen3_vl_text", "head_dim": 16, "rope_parameters": VL_ROPE},
    "qwen3-vl moe": {
        "family": "qwen3_vl_moe_text",
        "head_dim": 16,
        "rope_parameters": VL_ROPE,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [1],
        **EXPERTS,
    },
}
