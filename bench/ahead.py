"""How often drafting ahead foresees a real target's verdict, and that it changes no token."""

import argparse
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from bench.common import SMOL, Row, model_options, parse, parser_for, prompt_of, random_prompts, report, short_prompts
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.model.chunk import Chunk, SampledTokens
from runtime.pool.engine import PoolEngine
from runtime.sequences.sequence import Sequence


def answers(args: argparse.Namespace, frontend: Frontend) -> list[list[int]]:
    """Runs the prompts one at a time."""
    rows = short_prompts(args.prompts, args.count) if args.prompts else random_prompts(args.count, 16)
    tokens = []
    for seed, row in enumerate(rows):
        params = SamplingParams(temperature=args.temperature, max_tokens=args.new_tokens, seed=seed)
        frontend.submit(request := frontend.intake.prepare(prompt_of(row), params))
        while frontend.busy:
            frontend.step()
        tokens.append(request.samples[0].sequence.tokens)
    return tokens


def in_a_pool(args: argparse.Namespace, options: EngineOptions) -> tuple[Row, list[list[int]]]:
    """A round after a miss has no drafts, and is easier to guess. So rounds of full depth are also counted apart."""
    full_rounds: Counter[str] = Counter()
    with closing(Frontend(options)) as frontend:
        assert isinstance(frontend.engine, PoolEngine)
        planner = frontend.engine.planner
        verify = planner.speculator.verify
        before: Counter[str] | None = None  # the counts at the last verdict, if its round was of full depth

        def counting(sequence: Sequence, chunk: Chunk, sampled: SampledTokens) -> bool:
            """One request runs at a time, so a round's hit or miss has been counted by the next verdict."""
            nonlocal before
            now = Counter(
                hits=planner.stats.ahead_hits, misses=planner.stats.ahead_misses, late=planner.stats.ahead_late
            )
            full_rounds.update(now - before if before is not None else ())
            before = now if chunk.sampled == 1 + args.depth else None
            return verify(sequence, chunk, sampled)

        with patch.object(planner.speculator, "verify", counting):
            tokens = answers(args, frontend)
        stats = frontend.stats()
        guesses = planner.state.num_guesses
    verdicts = max(1, stats["ahead_hits"] + stats["ahead_misses"])
    row = {"guesses at the end": guesses, "verdicts": verdicts, "hit rate": stats["ahead_hits"] / verdicts}
    full = max(1, full_rounds["hits"] + full_rounds["misses"])
    row |= {"late": stats["ahead_late"] / verdicts, "of full depth": full, "their hit rate": full_rounds["hits"] / full}
    row["their late"] = full_rounds["late"] / full
    row["acceptance"] = stats["accepted_tokens"] / max(1, stats["verified_drafts"])
    return row | {"tokens/s": stats["generated_tokens"] / stats["elapsed_s"]}, tokens


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("1.7B"))
    parser.add_argument("--draft-model", default=SMOL.format("135M"))
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages; default: random tokens")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parse(parser, model="tiny", draft_model="tiny", count=2, new_tokens=24)
    one_device = EngineOptions(**model_options(args.model), device=args.device, draft_model=args.draft_model)
    one_device = replace(one_device, num_speculative_tokens=args.depth)
    row, tokens = in_a_pool(args, replace(one_device, draft_workers=1, target_workers=1, draft_ahead="on"))
    with closing(Frontend(one_device)) as frontend:
        row["outputs that differ"] = sum(map(list.__ne__, tokens, answers(args, frontend)))
        row["tokens/s in one process"] = frontend.stats()["generated_tokens"] / frontend.stats()["elapsed_s"]
    report(args, {f"{args.draft_model} drafting ahead for {args.model}": [row]})


if __name__ == "__main__":
    main()
