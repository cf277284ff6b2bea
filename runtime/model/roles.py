"""A role is a tensor's part in a layer. Loading, sharding, byte counts and training all read these tables."""

# Tensor parallelism divides all sizes but these.
UNDIVIDED_SIZES = ("hidden", "head", "experts", "latent", "delta_head", "conv", "per_layer", "one")
# Each role's shape is written in the names of `ModelConfig.sizes`. Fingerprints depend on the roles' order.
SHAPES = {
    "attention_norm": ("hidden",),
    "q": ("queries", "hidden"),
    "gated_q": ("gated_queries", "hidden"),  # each head's query, then a gate for its output
    "k": ("keys", "hidden"),
    "v": ("keys", "hidden"),  # A layer without `v` makes its values with `k`.
    "q_head_norm": ("head",),
    "k_head_norm": ("head",),
    "q_norm": ("queries",),  # a norm over all heads at once
    "k_norm": ("keys",),
    "sinks": ("heads",),
    "attention_out": ("hidden", "queries"),
    "delta_q": ("delta_keys", "hidden"),  # Mamba-2 has these roles too: see `DeltaRule`.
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
    "delta_skips": ("delta_heads",),
    "delta_norm": ("delta_head",),
    "delta_group_norm": ("delta_values",),  # a norm over the value heads that share a key head
    "delta_out": ("hidden", "delta_values"),
    "attention_post_norm": ("hidden",),  # the norm of a branch's output, before it joins the residual stream
    "feed_forward_norm": ("hidden",),
    "feed_forward_post_norm": ("hidden",),
    "gate": ("inner", "hidden"),  # Without a gate, a feed-forward's activation is squared ReLU.
    "up": ("inner", "hidden"),
    "down": ("hidden", "inner"),
    "router": ("experts", "hidden"),
    "router_norm": ("hidden",),
    "router_score_biases": ("experts",),  # A router with these biases has sigmoids for scores.
    "router_weight_scales": ("experts",),
    "latent_in": ("latent", "hidden"),  # The routed experts may work in a space that is narrower than the stream.
    "latent_out": ("hidden", "latent"),
    "expert_norm": ("hidden",),  # With norms of their own, the routed and the shared experts are parallel branches.
    "expert_post_norm": ("hidden",),
    "expert_gate": ("expert_inner", "latent"),
    "expert_up": ("expert_inner", "latent"),
    "expert_down": ("latent", "expert_inner"),
    "shared_norm": ("hidden",),
    "shared_post_norm": ("hidden",),
    "shared_gate": ("shared_inner", "hidden"),  # The shared expert is one that every token takes.
    "shared_up": ("shared_inner", "hidden"),
    "shared_down": ("hidden", "shared_inner"),
    "shared_router": ("one", "hidden"),
    "per_layer_gate": ("per_layer", "hidden"),  # This matrix gates the layer's own embedding of the token.
    "per_layer_out": ("hidden", "per_layer"),
    "per_layer_post_norm": ("hidden",),
    "stream_scale": ("one",),  # This scalar multiplies the residual stream after the layer.
}


def _starting_with(*prefixes: str) -> tuple[str, ...]:
    return tuple(role for role in SHAPES if role.startswith(prefixes))


KV_ROLES = ("k", "v", "k_head_norm", "k_norm")
ATTENTION_ROLES = ("q", "gated_q", "q_head_norm", "q_norm", *KV_ROLES, "sinks", "attention_out")
DELTA_ROLES = _starting_with("delta_")
MIXER_ROLES = ("attention_norm", *ATTENTION_ROLES, *DELTA_ROLES)
DENSE_ROLES = ("gate", "up", "down")
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
SHARED_EXPERT_ROLES = _starting_with("shared_")
LATENT_ROLES = _starting_with("latent_")
SPARSE_ROLES = (*_starting_with("router", "expert_"), *LATENT_ROLES, *SHARED_EXPERT_ROLES)
FEED_FORWARD_ROLES = ("feed_forward_norm", *DENSE_ROLES, *SPARSE_ROLES)
PER_LAYER_ROLES = _starting_with("per_layer_")
# Tensor parallelism sums these roles' outputs over the shards.
SUMMED_ROLES = ("attention_out", "delta_out", "down", "expert_down", "shared_down", "latent_out")
# Those roles of a tuple that a layer has are fused into one matmul, so they share a format. The matrices that are not
# listed, such as routers and a recurrent layer's gates, are small and sensitive, and keep floats.
QUANTISED_MATMULS = (
    ("q", "gated_q", "k", "v"), ("attention_out",), ("gate", "up"), ("down",), ("expert_gate", "expert_up"),
    ("expert_down",), ("delta_q", "delta_k", "delta_v", "delta_z"), ("delta_out",), ("shared_gate", "shared_up"),
    ("shared_down",), ("latent_in",), ("latent_out",),
)  # fmt: skip
