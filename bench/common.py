"""What every benchmark shares: flags, workloads, timing and the report."""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runtime import SamplingParams
from runtime.executor.devices import emulated_card, first_device
from runtime.executor.proofs.measuring import bandwidth_over, matmul_rate
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.reference import as_cached
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.model.shapes import bundled_shape
from runtime.planning.plots import check_outputs

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
Row = dict[str, Any]


def parser_for(description: str | None, plots: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"outrider bench {Path(sys.argv[0]).stem}", description=description)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tiny", action="store_true", help="a tiny dummy model and workload, to check that it runs")
    parser.add_argument("--json", type=Path, help="also write the results here")
    if plots:
        parser.add_argument("--plot", type=Path, help="also draw the results into this image")
    return parser


def parse(parser: argparse.ArgumentParser, **tiny_defaults: Any) -> argparse.Namespace:
    if parser.parse_args().tiny:
        parser.set_defaults(**tiny_defaults)
    arguments = parser.parse_args()
    try:  # A long run must not end in results that cannot be written.
        check_outputs(arguments.json, getattr(arguments, "plot", None))
    except ValueError as error:
        parser.error(str(error))
    return arguments


def device_of(arguments: argparse.Namespace) -> torch.device:
    return first_device(arguments.device)


def is_emulated(arguments: argparse.Namespace) -> bool:
    return emulated_card(arguments.device) is not None


def is_bundled(model: str) -> bool:
    return bundled_shape(model) is not None


def model_path(model: str) -> str:
    return str(bundled_shape(model) or model)


def model_options(model: str) -> dict[str, Any]:
    """A bundled shape's name means dummy weights of that shape."""
    return {"model": model_path(model), "load_format": "dummy" if is_bundled(model) else "safetensors"}


def random_prompts(count: int, length: int, seed: int = 0) -> list[dict[str, Any]]:
    draw = random.Random(seed)
    return [{"prompt_token_ids": draw.choices(range(20, 250), k=length)} for _ in range(count)]


def read_prompts(path: Path) -> list[Row]:
    """Rows with `messages` and a `category`, such as Spec-Bench's first turns."""
    with path.open(encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def short_prompts(path: Path, count: int, most_characters: int = 400) -> list[Row]:
    """Short rows, taken from each category in turn."""
    by_category: dict[str, list[Row]] = {}
    for row in read_prompts(path):
        if len(row["messages"][0]["content"]) <= most_characters:
            by_category.setdefault(row.get("category", "all"), []).append(row)
    ranked = [(turn, row) for rows in by_category.values() for turn, row in enumerate(rows)]
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])[:count]]


def prompt_of(row: Row) -> Row:
    return {key: value for key, value in row.items() if key in ("messages", "prompt_token_ids")}


def random_block(cache: torch.Tensor) -> torch.Tensor:
    """Normal keys and values, as one of its blocks holds them."""
    return as_cached(torch.randn(*cache.shape[1:-1], head_dim_of(cache), device=cache.device), cache.dtype)


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def range_of(values: Sequence[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def memory_bandwidth(device: torch.device, tiny: bool) -> float:
    return bandwidth_over(torch.ones(2**8 if tiny else 2**18, 1024, device=device))


def ceilings(device: torch.device, dtype: torch.dtype, tiny: bool) -> Row:
    flops = matmul_rate(128 if tiny else 8192 if device.type == "cuda" else 1024, dtype, device)
    return {"memory GB/s": memory_bandwidth(device, tiny) / 1e9, "matmul GFLOP/s": flops / 1e9}


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parent, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def machine(device: torch.device) -> Row:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown"),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "commit": _output_of("git", "describe", "--always", "--dirty"),
    }
    if device.type == "cuda":
        query = "--query-gpu=driver_version,pcie.link.gen.max,pcie.link.width.current"
        link = _output_of("nvidia-smi", query, "--format=csv,noheader")
        facts |= {"gpu": torch.cuda.get_device_name(device), "driver, PCIe generation, lanes": link}
    return facts


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def print_table(title: str, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)


def report(arguments: argparse.Namespace, tables: dict[str, list[Row]]) -> None:
    if is_emulated(arguments):
        tables = {f"Emulated, with any acceptance scripted: {title}": rows for title, rows in tables.items()}
    tables = {"Machine": [machine(device_of(arguments)) | {"--device": arguments.device}], **tables}
    for title, rows in tables.items():
        print_table(title, rows)
    if arguments.json:
        arguments.json.write_text(json.dumps({"arguments": vars(arguments), **tables}, indent=1, default=str) + "\n")


def room_for(config: ModelConfig, requests: int, tokens: int) -> int:
    """A `kv_cache_tokens` that holds that many requests of that length, with any recurrent state."""
    return requests * CacheLayout(config, 1).request_bytes(tokens) // config.kv_layout(1).token_bytes
