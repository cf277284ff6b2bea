"""What `batch_invariant` costs in speed, and whether a request's logprobs then really do not depend on its batch."""

import argparse
import statistics
from functools import partial

from bench.common import Row, model_options, parse, parser_for, random_prompts, report, room_for
from bench.throughput import outrider_seconds
from runtime import LLM, SamplingParams
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for

_COMPARED = 4  # requests


def _changed_by_the_batch(llm: LLM, prompts: list[Row], new_tokens: int) -> str:
    params = SamplingParams(seed=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)
    together = [result.outputs[0] for result in llm.generate(prompts, params)[:_COMPARED]]
    alone = [llm.generate(prompt, params)[0].outputs[0] for prompt in prompts[:_COMPARED]]
    pairs = zip(together, alone, strict=True)
    changed = sum((one.token_ids, one.logprobs) != (other.token_ids, other.logprobs) for one, other in pairs)
    return f"{changed} of {len(alone)}"


def _cost(usual: LLM, invariant: LLM, batch: int, args: argparse.Namespace) -> Row:
    """The two engines take turns."""
    seconds = partial(outrider_seconds, prompts=random_prompts(batch, args.prompt_tokens), new_tokens=args.new_tokens)
    runs = [(seconds(usual), seconds(invariant)) for _ in range(1 + args.repeats)][1:]  # The first only warms up.
    row: Row = {"batch": batch}
    for index, (phase, tokens) in enumerate([("prefill", args.prompt_tokens), ("decode", args.new_tokens - 1)]):
        row[f"{phase} tokens/s"] = batch * tokens / statistics.median(off[index] for off, _ in runs)
        row[f"{phase}: share lost"] = 1 - statistics.median(off[index] / on[index] for off, on in runs)
    return row


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="qwen3-8b", help="a checkpoint, or a bundled shape")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parse(parser, model="tiny", batches=[1, 4], prompt_tokens=16, new_tokens=4, repeats=1)
    options = model_options(args.model) | {"device": args.device, "quantization": args.quantization}
    largest = max(args.batches)
    room = room_for(config_for(EngineOptions(**options)), largest, args.prompt_tokens + args.new_tokens + 32)
    # One forward takes every prompt, so that the decode time is of decoding alone.
    options |= {"max_num_seqs": largest, "max_num_batched_tokens": largest * args.prompt_tokens}
    options |= {"kv_cache_tokens": room, "enable_prefix_caching": False}
    with LLM(**options) as usual, LLM(**options, batch_invariant=True) as invariant:
        costs = [_cost(usual, invariant, batch, args) for batch in args.batches]
        prompts = random_prompts(largest, args.prompt_tokens)
        engines = {"off": usual, "on": invariant}
        changed = {name: _changed_by_the_batch(llm, prompts, args.new_tokens) for name, llm in engines.items()}
    report(args, {f"The cost of batch_invariant, {args.model}": costs, "Requests that their batch changed": [changed]})


if __name__ == "__main__":
    main()
