"""The configs of some well-known models, with no weights or tokenizer, for benchmarks, plans and emulated cards."""

from pathlib import Path

BUNDLED_SHAPES = {path.parent.name: path.parent for path in sorted(Path(__file__).parent.glob("*/config.json"))}


def bundled_shape(model: str) -> Path | None:
    """The folder of the shape that `model` names, bare or by its path in a checkout. A real folder comes first."""
    return None if Path(model).is_dir() else BUNDLED_SHAPES.get(model.removeprefix("bench/models/"))
