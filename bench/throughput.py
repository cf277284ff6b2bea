"""Prefill and decode tokens/s by batch size, beside transformers and llama.cpp. Medians of alternating runs."""

import argparse
import resource
import shlex
import statistics
import time
from collections import defaultdict
from pathlib import Path

from bench import peers
from bench.common import (
    SMOL,
    Row,
    ceilings,
    device_of,
    exactly,
    model_options,
    model_path,
    parse,
    parser_for,
    plot,
    random_prompts,
    report,
)
from runtime import LLM
from runtime.model.config import DTYPES, load_config


def outrider_seconds(llm: LLM, batch: int, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Seconds until every request has its first token, and from there to the last."""
    started = time.monotonic()
    results = llm.generate(random_prompts(batch, prompt_tokens), exactly(new_tokens))
    first = max(result.metrics.first_token_time or 0 for result in results)
    return first - started, max(result.metrics.finished_time or 0 for result in results) - first


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument("--model", default=SMOL.format("360M"), help="a checkpoint, or a shape in bench/models")
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--transformers", nargs="*", choices=DTYPES, help="its dtypes; default: ours; none leaves it out"
    )
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("LLAMA_BATCHED_BENCH", "GGUF"))
    parser.add_argument("--llama-cpp-flags", default="")
    return parse(parser, model="tiny", dtype="float32", batches=[1, 4], prompt_tokens=16, new_tokens=4, repeats=1)


def main() -> None:
    args = arguments()
    device, prompt, new, largest = device_of(args), args.prompt_tokens, args.new_tokens, max(args.batches)
    config = load_config(model_path(args.model), args.dtype)
    # One forward takes every prompt, as the peers' do, so that the decode time is of decoding alone.
    limits = {"max_num_seqs": largest, "max_num_batched_tokens": largest * prompt, "enable_prefix_caching": False}
    llm = LLM(
        **model_options(args.model),
        dtype=args.dtype,
        device=args.device,
        kv_cache_tokens=largest * (prompt + new + 16),
        **limits,
    )
    rates: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)

    def record(name: str, batch: int, seconds: tuple[float, float]) -> None:
        rates[name, batch].append((batch * prompt / seconds[0], batch * (new - 1) / seconds[1]))

    outrider_seconds(llm, largest, prompt, new)  # a warm-up that also reaches the peak memory, before any peer loads
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    kv = largest * (prompt + new) * config.kv_layout(1).token_bytes
    memory = {"peak host GB": peak / 1e9, "weights GB": config.weight_bytes / 1e9, "KV in use GB": kv / 1e9}
    limit = ceilings(device, config.dtype, args.tiny)
    dtypes = [args.dtype] if args.transformers is None else args.transformers
    models = {f"transformers {name}": peers.load_transformers(args.model, DTYPES[name], device) for name in dtypes}
    for _ in range(args.repeats):
        for batch in args.batches:
            record("outrider", batch, outrider_seconds(llm, batch, prompt, new))
            if args.llama_cpp:
                program, gguf = args.llama_cpp
                rates["llama.cpp", batch].append(
                    peers.llama_cpp_rates(program, gguf, shlex.split(args.llama_cpp_flags), batch, prompt, new)
                )
            for name, model in models.items():
                ids = [each["prompt_token_ids"] for each in random_prompts(batch, prompt)]
                record(name, batch, peers.transformers_seconds(model, ids, new))

    rows: list[Row] = []
    step_bytes = config.layers * config.layer_bytes + config.head_bytes
    for (name, batch), runs in rates.items():
        prefill, decode = (statistics.median(column) for column in zip(*runs, strict=True))
        row = {"runtime": name, "batch": batch, "prefill tokens/s": prefill, "decode tokens/s": decode}
        if name == "outrider":
            ours = prefill, decode
            row["share of memory bandwidth"] = decode / batch * step_bytes / 1e9 / limit["memory GB/s"]
        else:
            row |= {"outrider's prefill ×": ours[0] / prefill, "outrider's decode ×": ours[1] / decode}
        rows.append(row)
    report(args, {"Ceilings": [limit], "Memory": [memory], f"{args.model}, {prompt} + {new} tokens": rows})
    plot(
        args.plot,
        [(phase, rows, "batch", f"{phase} tokens/s", "runtime") for phase in ("decode", "prefill")],
        log_x=True,
    )


if __name__ == "__main__":
    main()
