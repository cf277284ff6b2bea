"""Measures this machine's device, and writes it as a card's file for `device="emulated:FILE"`."""

import json
import time
from functools import partial
from pathlib import Path

import psutil
import torch

from bench.common import ceilings, device_of, machine, parse, parser_for, report
from runtime.executor.emulated.card import FORMAT, path_of, read_card
from runtime.executor.memory import GB, memory_of
from runtime.executor.proofs.measuring import median_seconds
from runtime.kernels import kernels_for
from runtime.kernels.interface import Norm
from runtime.model.graphs import cuda_recorder
from runtime.model.runner import computing_on

_LAUNCHES = 200


def _kernel_shares(device: torch.device, tiny: bool) -> dict[str, float]:
    """The device's peak rates, and the share of each that the engine's matmuls reach, on 4 rows and on 2,048."""
    best = ceilings(device, torch.bfloat16, tiny)
    kernels = kernels_for(device)
    side = 256 if tiny else 16384
    matrix = kernels.pack(torch.randn(side, side, device=device, dtype=torch.bfloat16))
    few, many = (torch.randn(rows, side, device=device, dtype=torch.bfloat16) for rows in (4, 2048))
    reading, computing = (median_seconds(partial(kernels.linear, x, matrix), device) for x in (few, many))
    return {
        "memory_gb_s": best["memory GB/s"],
        "memory_share": 2 * side**2 / reading / 1e9 / best["memory GB/s"],
        "tflops": best["matmul GFLOP/s"] / 1e3,
        "tflops_share": 2 * 2048 * side**2 / computing / 1e9 / best["matmul GFLOP/s"],
    }


def _launch_costs(device: torch.device) -> dict[str, float]:
    kernels = kernels_for(device)
    x = torch.ones(1, 64, device=device)
    norm = Norm(torch.ones(64, device=device), 1e-6)

    def launch_many() -> None:
        for _ in range(_LAUNCHES):
            kernels.rms_norm(x, norm)

    in_graph = median_seconds(cuda_recorder(device)(launch_many) if device.type == "cuda" else launch_many, device)
    started = time.perf_counter()
    launch_many()
    eager = time.perf_counter() - started
    return {"launch_us": 1e6 * in_graph / _LAUNCHES, "eager_launch_us": 1e6 * eager / _LAUNCHES}


def _copy_rate(source: torch.Tensor, device: torch.device) -> float:
    copy = partial(torch.empty_like(source, device=device).copy_, source, non_blocking=True)
    return source.nbytes / median_seconds(copy, device) / 1e9


def measure(device: torch.device, tiny: bool) -> dict[str, float]:
    _, free, total = memory_of(device)
    size = 2**16 if tiny else 2**28
    figures = {"memory_gb": (total or free) / GB, "host_memory_gb": psutil.virtual_memory().total / GB}
    figures["host_link_gb_s"] = _copy_rate(
        torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda"), device
    )
    if device.type == "cuda" and (gpus := torch.cuda.device_count()) > 1:
        neighbour = torch.device("cuda", (device.index + 1) % gpus)
        figures["link_gb_s"] = _copy_rate(torch.ones(size, dtype=torch.uint8, device=neighbour), device)
    return figures | _kernel_shares(device, tiny) | _launch_costs(device)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--out", type=Path, help="the card's file; default: card-file.json beside --json, or here")
    args = parse(parser)
    out = args.out or (args.json or Path("card")).with_name("card-file.json")
    device = device_of(args)
    with computing_on(device):
        measured = measure(device, args.tiny)
        facts = machine(device)
    name = facts.get("gpu", facts["cpu"])
    borrowed = json.loads(path_of("h100").read_text())["figures"]
    figures = {
        each: {"value": figure["value"], "source": "Not measured: as the H100's"} for each, figure in borrowed.items()
    }
    source = f"Measured on {name} by bench.card, at commit {facts['commit']}"
    figures |= {each: {"value": float(f"{value:.4g}"), "source": source} for each, value in measured.items()}
    out.write_text(json.dumps(FORMAT.stamp({"name": name, "figures": figures}), indent=2) + "\n")
    read_card(str(out))
    report(args, {f"Written to {out}": [{"figure": each, **figure} for each, figure in figures.items()]})


if __name__ == "__main__":
    main()
