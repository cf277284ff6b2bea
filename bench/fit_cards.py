"""Fits the bundled cards to kernel times from real ones, and holds the result against whole servers."""

import csv
import functools
import itertools
import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.common import Row, parse, parser_for, report
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.executor.emulated import card as cards
from runtime.executor.emulated.card import KernelFit, path_of
from runtime.executor.emulated.counting import AttentionKernel, Kernel
from runtime.executor.emulated.roofline import attention_work, kernel_work
from runtime.model.config import ModelConfig
from runtime.planning.emulated import EmulatedHardware
from runtime.planning.layouts import Layout
from runtime.planning.search import Search
from runtime.planning.serving import Workload

SOURCE = "Fitted to ai-dynamo/aiconfigurator@095f58a (NVIDIA, Apache-2.0)"
CARDS = {"h100": "h100", "h200": "h200", "a100": "a100", "l40s": "l40s", "rtxpro6000": "rtxpro6000-pcie"}
_SHAPES = {"Qwen/Qwen3-32B": "qwen3-32b", "meta-llama/Llama-3.1-8B-Instruct": "llama-3.1-8b"}
_LEAST_SIDE = 512  # No model that is worth a GPU has a narrower matrix.
_MOST_HEAD_DIM = 256
_OUTLIER = 0.1  # A row that is further out than this share counts in proportion to its error, not to its square.
_MOST_LOG_CHANGE = 8  # The line search would otherwise overflow.
_MOST_FITTED_SHARDS = 2  # Wider servers are held out, so that no figure can stand in for a width.
_CURVE_TOLERANCE = 0.05
_NVLINK_GB_S = 100  # A slower link is PCIe, on which Outrider sums by NCCL alone.

Columns = dict[str, NDArray[Any]]


class Timings(NamedTuple):
    work: NDArray[np.float64]  # [3, rows]: bytes, operations and steps
    seconds: NDArray[np.float64]

    def where(self, chosen: NDArray[np.bool_]) -> "Timings":
        return Timings(self.work[:, chosen], self.seconds[chosen])


def read_table(path: Path, card: str) -> Columns:
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path, filters=[("card", "=", card)])
    columns = {name: np.array(values) for name, values in table.to_pydict().items()}
    return {name: each if each.dtype.kind == "U" else each.astype(np.float64) for name, each in columns.items()}


def _matmuls(table: Columns, dtype: str, weight_bytes: int) -> Timings:
    inputs, outputs = table["inputs"], table["outputs"]
    sizes: Any = 2 * (inputs + outputs), 2 * inputs * outputs, weight_bytes * inputs * outputs
    work = np.array(kernel_work(Kernel(*sizes, steps=inputs), table["rows"]))  # type: ignore[arg-type, misc]
    return Timings(work, table["us"] / 1e6).where(
        (table["dtype"] == dtype) & (np.minimum(inputs, outputs) >= _LEAST_SIDE)
    )


def _attentions(table: Columns, query_lens: NDArray[Any], kv_lens: NDArray[Any]) -> Timings:
    shapes = np.column_stack([table[name] for name in ("heads", "kv_heads", "head_dim", "window")]).astype(int)
    work = np.empty((3, len(shapes)))
    for heads, kv_heads, head_dim, window in np.unique(shapes, axis=0):
        kernel = AttentionKernel(heads, kv_heads, head_dim, 2, 4 * kv_heads * head_dim, window)
        own = (shapes == (heads, kv_heads, head_dim, window)).all(1)
        work[:, own] = attention_work(kernel, query_lens[own], kv_lens[own]) * table["batch"][own]
    return Timings(work, table["us"] / 1e6).where(table["head_dim"] <= _MOST_HEAD_DIM)


def _experts(table: Columns) -> Timings:
    hidden, width, chosen = table["hidden"], table["width"] / table["shards"], table["top_k"]
    weights = 3 * hidden * width
    sizes: Any = (
        chosen * 6 * (hidden + width),
        chosen * 2 * weights,
        2 * table["experts"] * weights,
        chosen / table["experts"],
    )
    work = np.array(kernel_work(Kernel(*sizes, row_steps=chosen), table["rows"]))  # type: ignore[arg-type, misc]
    return Timings(work, table["us"] / 1e6).where(table["dtype"] == "bfloat16")


def timings_of(data: Path, card: str) -> dict[str, Timings]:
    """Each kind's rows, with the work that an emulated card would count for them."""
    products, prefill, decode, experts = (
        read_table(data / f"{name}.parquet", card)
        for name in ("products", "prefill_attention", "decode_attention", "experts")
    )
    timings = {
        cards.MATMUL: _matmuls(products, "bfloat16", 2),
        cards.FP8_MATMUL: _matmuls(products, "fp8", 1),
        cards.PREFILL_ATTENTION: _attentions(prefill, prefill["tokens"], prefill["tokens"]),
        cards.DECODE_ATTENTION: _attentions(decode, np.ones_like(decode["context"]), decode["context"]),
        cards.EXPERTS: _experts(experts),
    }
    return {kind: each for kind, each in timings.items() if len(each.seconds)}


def from_memory(timings: Timings, peak_gb_s: float) -> Timings:
    """Leaves out the rows that are faster than memory allows. Those were timed in the L2 cache, as no model's are."""
    least_latency = np.quantile(timings.seconds, 0.001)
    return timings.where(timings.seconds >= least_latency + timings.work[0] / (peak_gb_s * 1e9))


def fit(timings: Timings, first_guess: KernelFit) -> KernelFit:
    """Minimises the relative error. A figure that no row depends on stays near its first guess."""
    work = torch.from_numpy(timings.work)
    measured = torch.from_numpy(timings.seconds).log()
    guess = torch.tensor(first_guess, dtype=torch.float64).log()
    figures = guess.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([figures], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        bounded: Any = figures.clamp(guess - _MOST_LOG_CHANGE, guess + _MOST_LOG_CHANGE).exp()
        predicted: Any = KernelFit(*bounded).seconds(*work)
        total = torch.nn.functional.smooth_l1_loss(predicted.log(), measured, beta=_OUTLIER)
        total = total + 1e-4 * (figures - guess).square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return KernelFit(*(float(f"{each:.4g}") for each in figures.exp().tolist()))


def _few_points(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that a curve needs in order to pass all the others within the tolerance (Douglas and Peucker)."""
    sizes, seconds = np.array(points).T
    errors = abs(np.interp(sizes, sizes[[0, -1]], seconds[[0, -1]]) / seconds - 1)
    if errors.max() <= _CURVE_TOLERANCE:
        return [points[0], points[-1]]
    worst = int(errors.argmax())
    return _few_points(points[: worst + 1])[:-1] + _few_points(points[worst:])


def all_reduces(table: Columns, has_nvlink: bool) -> Iterator[dict[str, Any]]:
    """Over NVLink, Outrider too sums small tensors by a kernel of its own. No size counts as slower than a larger."""
    kernels = ["NCCL", "vLLM_custom_graph"] if has_nvlink else ["NCCL"]
    for count in np.unique(table["cards"]):
        own = np.isin(table["kernel"], kernels) & (table["cards"] == count)
        sizes = np.unique(table["elements"][own])
        least = [table["us"][own & (table["elements"] >= size)].min() for size in sizes]
        points: list[tuple[float, float]] = [
            (int(2 * size), float(f"{us / 1e6:.3g}")) for size, us in zip(sizes, least, strict=True)
        ]
        source = f"{SOURCE}: {' or '.join(kernels)}"
        yield {"cards": int(count), "seconds": _few_points(points), "source": source}


def refit(data: Path, card: str, stored: dict[str, Any]) -> dict[str, Timings]:
    """Puts a card's fits into its `stored` file, and returns each kind's timings."""
    figures = stored["figures"]
    peak_gb_s, peak_tflops = figures["memory_gb_s"]["value"], figures["tflops"]["value"]
    timings = timings_of(data, card)
    fits: dict[str, KernelFit] = {}
    for kind, each in timings.items():
        is_decode = kind == cards.DECODE_ATTENTION
        tflops = fits[cards.PREFILL_ATTENTION].tflops if is_decode else 0.7 * peak_tflops
        fits[kind] = fit(from_memory(each, peak_gb_s), KernelFit(5, 0.85 * peak_gb_s, tflops, 1))
        if is_decode:  # One query a request says little of the arithmetic, which verifying several depends on.
            fits[kind] = fits[kind]._replace(tflops=tflops)
    stored["kernels"] = {kind: each._asdict() | {"source": SOURCE} for kind, each in fits.items()}
    sums = read_table(data / "all_reduce.parquet", card)
    stored["all_reduces"] = list(all_reduces(sums, figures["link_gb_s"]["value"] > _NVLINK_GB_S))

    products = read_table(data / "products.parquet", card)
    is_tiny = (products["dtype"] == "bfloat16") & (products["rows"] * products["inputs"] * products["outputs"] <= 2**14)
    pair = (sums["kernel"] == "NCCL") & (sums["cards"] == 2)
    largest = sums["elements"][pair].argmax()
    measured = {
        "launch_us": (np.median(products["us"][is_tiny]), "the smallest matmuls"),
        "memory_share": (fits[cards.MATMUL].gb_s / peak_gb_s, "matmuls"),
        "tflops_share": (fits[cards.MATMUL].tflops / peak_tflops, "matmuls"),
        "link_us": (sums["us"][pair].min(), "NCCL's smallest all-reduce on two cards"),
        "link_gb_s": (
            2 * sums["elements"][pair][largest] / sums["us"][pair][largest] / 1e3,
            "NCCL's largest all-reduce on two cards",
        ),
    }
    for name, (value, what) in measured.items():
        figures[name] = {"value": float(f"{value:.3g}"), "source": f"{SOURCE}: {what}"}
    return timings


def card_text(stored: dict[str, Any]) -> str:
    """JSON with a line for each figure, fit and curve."""

    def lines(value: Any) -> str:
        if isinstance(value, dict):
            return (
                "{\n"
                + ",\n".join(f"    {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
                + "\n  }"
            )
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(each)}" for each in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {lines(value)}" for key, value in stored.items()) + "\n}\n"


class Server(NamedTuple):
    model: str
    shards: int
    concurrency: int
    prompt_tokens: int
    new_tokens: int


def read_servers(path: Path) -> dict[Server, float]:
    """The seconds of a whole request on H100s, by the best engine that was measured in each set-up."""
    best: dict[Server, float] = defaultdict(lambda: math.inf)
    with path.open(encoding="utf-8-sig") as file:
        for row in (row for row in csv.DictReader(file) if row["card"] == "h100"):
            server = Server(_SHAPES.get(row["model"], row["model"]), *(int(row[name]) for name in Server._fields[1:]))
            seconds = (float(row["first_token_ms"]) + (server.new_tokens - 1) * float(row["token_ms"])) / 1e3
            best[server] = min(best[server], seconds)
    return best


def planned_seconds(stored: dict[str, Any], servers: Iterable[Server]) -> NDArray[np.float64]:
    """What `outrider plan` gives for a whole request in each set-up, on the card whose file is `stored`."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(card_text(stored))
        file.flush()

        @functools.cache
        def loaded(model: str, shards: int) -> tuple[EmulatedHardware, ModelConfig]:
            options = EngineOptions(model, device=f"emulated:{file.name}", load_format="dummy")
            config = config_for(options)
            return EmulatedHardware(options, config, None, shards), config

        seconds = []
        for model, shards, concurrency, *lengths in servers:
            search = Search(*loaded(model, shards), Workload(*lengths))
            point = search.with_in_flight(Layout(tuple(search.hardware.devices), shards=shards), concurrency)
            seconds.append(concurrency / point.requests_per_second)
    return np.array(seconds)


def _with_losses(stored: dict[str, Any], gap_us: float, sustained_share: float, source: str) -> dict[str, Any]:
    values = {"kernel_gap_us": gap_us, "sustained_share": sustained_share}
    figures = {name: {"value": round(value, 2), "source": source} for name, value in values.items()}
    return stored | {"figures": stored["figures"] | figures}


def fit_losses(h100: dict[str, Any], servers: dict[Server, float]) -> tuple[float, float]:
    """The two figures that no table of lone kernels shows. A request's time is close to linear in each."""
    narrow = {server: seconds for server, seconds in servers.items() if server.shards <= _MOST_FITTED_SHARDS}
    base, with_more_gap, with_less_share = (
        planned_seconds(_with_losses(h100, gap_us, share, ""), narrow) for gap_us, share in ((1, 1), (2, 1), (1, 0.8))
    )

    def error(losses: tuple[float, float]) -> float:
        gap_us, share = losses
        predicted = base + (gap_us - 1) * (with_more_gap - base) + 4 * (1 / share - 1) * (with_less_share - base)
        return float(abs(np.log(predicted / list(narrow.values()))).sum())

    return min(itertools.product(np.arange(0.1, 5, 0.1).tolist(), np.arange(0.6, 1.001, 0.01).tolist()), key=error)


def _errors(predicted: Any, measured: Any) -> Row:
    ratios = np.divide(predicted, measured)
    error, worst = np.quantile(abs(ratios - 1), [0.5, 0.9]).tolist()
    summary = {"median error %": 100 * error, "9 in 10 within %": 100 * worst}
    return {"rows": len(ratios)} | summary | {"predicted over measured": statistics.median(ratios.tolist())}


def draw(path: Path, panels: dict[str, dict[str, tuple[Any, Any]]]) -> None:
    """Each panel has series of measured and predicted seconds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8), layout="constrained")
    for index, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, 3, index, title=title, xlabel="measured, s", ylabel="predicted, s")
        for name, (measured, predicted) in series.items():
            every = max(1, len(measured) // 400)
            axes.loglog(measured[::every], predicted[::every], ".", markersize=3 if every > 1 else 6, label=name)
        axes.plot(axes.get_xlim(), axes.get_xlim(), color="black", linewidth=0.6)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=70)


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument("data", type=Path, help="a folder with the tables that docs/emulation.md describes")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS), help="the H100 is always fitted")
    parser.add_argument("--write", action="store_true", help="overwrite the bundled cards")
    args = parse(parser)
    panels: dict[str, dict[str, tuple[Any, Any]]] = defaultdict(dict)
    files = {card: json.loads(path_of(CARDS[card]).read_text()) for card in ("h100", *args.cards)}
    kernel_rows = []
    for card, stored in files.items():
        for kind, timings in refit(args.data, card, stored).items():
            fitted = KernelFit(*(stored["kernels"][kind][name] for name in KernelFit._fields))
            predicted: Any = fitted.seconds(*timings.work)
            kernel_rows.append({"card": card, "kernel": kind} | fitted._asdict() | _errors(predicted, timings.seconds))
            panels[kind][card] = timings.seconds, predicted

    servers = read_servers(args.data / "serving.csv")
    losses = fit_losses(files["h100"], servers)
    for card, stored in files.items():
        source = f"{SOURCE}: whole servers on one and two cards" if card == "h100" else "Assumed: as the H100's"
        files[card] = _with_losses(stored, *losses, source)
        if args.write:
            path_of(CARDS[card]).write_text(card_text(files[card]))
    measured, predicted = np.array(list(servers.values())), planned_seconds(files["h100"], servers)
    server_rows = []
    for shards in sorted({server.shards for server in servers}):
        own = np.array([server.shards == shards for server in servers])
        panels["whole requests on H100 servers"][f"{shards} shard(s)"] = measured[own], predicted[own]
        row = {"shards": shards, "held out": shards > _MOST_FITTED_SHARDS}
        server_rows.append(row | _errors(predicted[own], measured[own]))
    title = "A whole request on real servers, with a gap of {:.1f} µs and a sustained share of {:.2f}".format(*losses)
    report(args, {"Kernels, over all rows": kernel_rows, title: server_rows})
    if args.plot:
        draw(args.plot, panels)


if __name__ == "__main__":
    main()
