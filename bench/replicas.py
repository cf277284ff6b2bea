"""How replicas scale on a compute-bound job: `data_parallel_size`, with one thread or one GPU each."""

import statistics
import time
from contextlib import ExitStack

import torch

from bench.common import SMOL, Row, device_of, exactly, model_options, parse, parser_for, random_prompts, report
from runtime import LLM


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16, help="of each replica")
    parser.add_argument("--tokens", type=int, nargs=2, default=[48, 24], metavar=("PROMPT", "NEW"))
    parser.add_argument("--repeats", type=int, default=5)
    args = parse(parser, model="tiny", requests=4, repeats=1)
    options = model_options(args.model) | {"device": args.device, "max_num_seqs": args.batch}
    seconds: dict[int, list[float]] = {args.replicas: [], 1: []}
    with ExitStack() as stack:
        engines = {}
        for count in seconds:  # replicas divide this process's threads
            torch.set_num_threads(count if device_of(args).type == "cpu" else torch.get_num_threads())
            engines[count] = stack.enter_context(LLM(**options, data_parallel_size=count))
        for repeat in range(args.repeats):
            for count, llm in engines.items():
                started = time.perf_counter()
                llm.generate(random_prompts(args.requests, args.tokens[0], repeat), exactly(args.tokens[1]))
                seconds[count].append(time.perf_counter() - started)
    rows: list[Row] = []
    for count in sorted(seconds):
        ratios = sorted(one / own for one, own in zip(seconds[1], seconds[count], strict=True))
        rate = args.requests * args.tokens[1] / statistics.median(seconds[count])
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        rows.append({"replicas": count, "tokens/s": rate, "over one": statistics.median(ratios), "range": spread})
    report(args, {f"{args.model}, {args.repeats} alternating runs": rows})


if __name__ == "__main__":
    main()
