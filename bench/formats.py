"""Decoding with 4-bit float weights beside `int4`, on dummy weights of one shape. The formats take turns."""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.common import Row, model_path, parse, parser_for, random_prompts, range_of, report
from bench.throughput import outrider_seconds
from runtime import LLM

_AS_COMPRESSED_TENSORS = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 4}}}}


def start(args: argparse.Namespace, format: str, folder: Path) -> LLM:
    """As in published checkpoints, a 4-bit float model has its embedding and head in 16 bits."""
    config = json.loads(Path(model_path(args.model), "config.json").read_text())
    if format != "int4":
        config["quantization_config"] = _AS_COMPRESSED_TENSORS | {"format": f"{format}-pack-quantized"}
    (folder / "config.json").write_text(json.dumps(config))
    quantization = "int4" if format == "int4" else None
    return LLM(folder, load_format="dummy", device=args.device, quantization=quantization, enable_prefix_caching=False)


def compare(args: argparse.Namespace, engines: dict[str, LLM], batch: int) -> list[Row]:
    prompts = random_prompts(batch, args.prompt_tokens)
    rates: dict[str, list[float]] = {format: [] for format in engines}
    for _ in range(args.repeats):
        for format, llm in engines.items():
            _, seconds = outrider_seconds(llm, prompts, args.new_tokens)
            rates[format].append(batch * (args.new_tokens - 1) / seconds)
    rows = []
    for format, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, rates["int4"], strict=True)]
        figures = {"tokens/s": statistics.median(own), "× int4": statistics.median(ratios), "range": range_of(ratios)}
        rows.append({"batch": batch, "format": format, **figures})
    return rows


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="smollm2-360m", help="a bundled shape, or a folder with a config.json")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=9)
    args = parse(parser, model="tiny", batches=[2], new_tokens=3, repeats=1)
    with ExitStack() as stack:
        engines = {}
        for format in ("int4", "nvfp4", "mxfp4"):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            engines[format] = stack.enter_context(start(args, format, folder))
        rows = [row for batch in args.batches for row in compare(args, engines, batch)]
    report(args, {f"Decoding with {args.model}'s shape": rows})


if __name__ == "__main__":
    main()
