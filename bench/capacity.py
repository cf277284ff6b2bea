"""How many long requests an engine holds at once. That shows what sliding windows save by freeing their KV."""

import time

from bench.common import exactly, model_options, parse, parser_for, random_prompts, report
from runtime import LLM


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="gemma-3-27b", help="a checkpoint, or a bundled shape")
    parser.add_argument("--requests", type=int, default=8, help="more than are expected to fit")
    parser.add_argument("--tokens", type=int, nargs=2, default=[32512, 256], metavar=("PROMPT", "NEW"))
    args = parse(parser, model="tiny", requests=2, tokens=[40, 8])
    prompt_tokens, new_tokens = args.tokens
    decoding: set[str] = set()
    most_at_once = 0
    with LLM(**model_options(args.model), device=args.device, max_model_len=sum(args.tokens)) as llm:
        started = time.perf_counter()
        for number, prompt in enumerate(random_prompts(args.requests, prompt_tokens)):
            llm.add_request(str(number), prompt, exactly(new_tokens))
        while llm.has_unfinished_requests():
            updates = llm.step()
            decoding |= {update.request_id for update in updates}
            most_at_once = max(most_at_once, len(decoding))
            decoding -= {update.request_id for update in updates if update.finished}
        seconds = time.perf_counter() - started
        row = {"decoding at once": most_at_once, "preemptions": llm.stats()["preemptions"], "seconds": seconds}
    report(args, {f"{args.model}, {args.requests} requests of {sum(args.tokens):,} tokens": [row]})


if __name__ == "__main__":
    main()
