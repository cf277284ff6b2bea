"""How a model is cut into stages and shards."""

from runtime.model.config import ModelConfig


def split_layers(config: ModelConfig, stages: int, drafting: bool = False, first: int | None = None) -> list[range]:
    """Each stage's layers, so that the slowest stage is as fast as it can be.

    The last stage also runs the head. So does a first stage that drafts, after the adapter's layer.
    `first` fixes the first stage's layers, as an adapter does.
    """
    if stages > config.layers:
        raise ValueError(f"{config.name} has {config.layers} layers, too few for {stages} pipeline stages")
    head = config.head_bytes / config.layer_bytes
    extra = [(head + 1) * (drafting and stage == 0) + head * (stage == stages - 1) for stage in range(stages)]
    counts = [first or 1] + [1] * (stages - 1)
    for _ in range(config.layers - sum(counts)):
        counts[min(range(bool(first), stages), key=lambda stage: round(counts[stage] + extra[stage], 1))] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def check_shards(config: ModelConfig, shards: int) -> None:
    sizes = {"attention heads": config.heads, "MLP width": config.intermediate_size}
    if config.kv_heads > shards or shards % config.kv_heads:  # with more shards than KV heads, each is held by several
        sizes["KV heads"] = config.kv_heads
    for name, size in sizes.items():
        if size % shards:
            raise ValueError(f"tensor_parallel_size {shards} does not divide the {name} of {config.name} ({size})")
