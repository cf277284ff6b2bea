"""How a model is cut into stages and shards."""

from runtime.model.config import ModelConfig
from runtime.model.sharding import undivided


def adapter_in_layers(config: ModelConfig) -> float:
    """The bytes that an adapter reads for a token, in units of one layer's."""
    return 1 + config.as_drafter().covered_head_bytes / config.layer_bytes


def split_layers(
    config: ModelConfig, stages: int, drafting: bool = False, first: int | None = None, draft_bytes: float = 0
) -> list[range]:
    """Each stage's layers, so that the slowest stage is as fast as it can be.

    The last stage also runs the LM head. A first stage that drafts runs the adapter's layer and a reduced LM head.
    `first` fixes the first stage's layers, as an adapter does. `draft_bytes` is what a draft model reads there a tick.
    """
    last = config.layers + 1 - config.most_stages  # the fewest layers of the last stage
    if stages > config.most_stages:
        sharing = f", of which the last {last} share KV" if last > 1 else ""
        raise ValueError(f"{config.name} has {config.layers} layers{sharing}, too few for {stages} pipeline stages")
    extra = [0.0] * stages  # Each stage's work beside its layers is counted in layers too.
    extra[-1] += config.head_bytes / config.layer_bytes
    adapter = adapter_in_layers(config) if drafting else 0
    extra[0] += adapter + draft_bytes / config.layer_bytes
    counts = [first or 1] + [1] * (stages - 1)
    counts[-1] = max(counts[-1], last)
    if sum(counts) > config.layers:
        raise ValueError(f"a first stage of {first} layers leaves too few of {config.name} for {stages} stages")
    growing = range(1 if first else 0, stages)
    for _ in range(config.layers - sum(counts)):
        lightest = min(growing, key=lambda stage: round(counts[stage] + extra[stage], 1))
        counts[lightest] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def split_beside_a_draft(
    config: ModelConfig, stages: int, shards: int, draft: ModelConfig | None, depth: int
) -> list[range]:
    """Each stage's layers. A draft model on the first is not sharded, so it weighs more against layers that are."""
    if draft is None:
        return split_layers(config, stages)
    forwards = min(depth, 1) if draft.draft_block else depth
    return split_layers(config, stages, draft_bytes=forwards * draft.step_bytes * shards)


def exit_layer_for(config: ModelConfig, stages: int) -> int:
    """The layers of a first stage with a new adapter. That stage also waits for the driver, so it gets fewer."""
    return split_layers(config, stages, drafting=True, draft_bytes=config.layer_bytes / 2)[0].stop


def exit_layer_of_version_1(config: ModelConfig, stages: int) -> int:
    """The exit layer that version 1 of the training state used but did not store. Its adapter had the whole head."""
    return split_layers(config, stages, draft_bytes=config.layer_bytes + config.head_bytes)[0].stop


def allowed_splits(config: ModelConfig, ranks: int) -> list[tuple[int, int]]:
    """Each (stages, shards) that the model allows on that many ranks."""
    most_stages = min(ranks, config.most_stages)
    splits = [(stages, ranks // stages) for stages in range(1, most_stages + 1) if ranks % stages == 0]
    return [(stages, shards) for stages, shards in splits if not undivided(config, shards)]
