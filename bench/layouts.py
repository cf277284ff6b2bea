"""Every way to use the same EMULATED cards: total tokens/s against each request's, beside `outrider plan`'s figure."""

import argparse
from contextlib import closing
from dataclasses import replace

from bench.common import Row, exactly, parse, parser_for, random_prompts, report
from bench.pace import steady
from bench.plans import add_plan_flags, options_for, question_of
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.planning.plots import Panel, plot
from runtime.planning.search import Goal

_LONGEST = 1024  # No request ends while it is timed.


def decoding_rate(args: argparse.Namespace, options: EngineOptions, requests: int) -> float:
    with closing(Frontend(replace(options, max_model_len=args.prompt_tokens + _LONGEST))) as frontend:
        prompts = random_prompts(requests, args.prompt_tokens)
        return steady(frontend, prompts, exactly(_LONGEST), args.seconds).tokens_per_second


def best_of_each_mode(args: argparse.Namespace, device: str, cards: int) -> list[Row]:
    """Each mode runs in the layout, and with the options, that the plan finds best for that many requests."""
    question = question_of(args, device, cards)
    search = question.search(cards)
    rows = []
    for requests in (max(1, round(cards * each)) for each in args.requests_a_card):
        ranking, _ = search.rank(Goal(requests))
        for mode, best in {each.layout.mode: each for each in reversed(ranking)}.items():
            if args.only and mode not in args.only:
                continue
            rate = decoding_rate(args, options_for(args, question, best), requests)
            row: Row = {"mode": mode, "layout": best.layout.name, "depth": best.layout.depth or None}
            row |= {"requests": requests, "total tokens/s": rate, "each request's tokens/s": rate / requests}
            rows.append(row | {"planned": search.decoding_rate(best.layout, requests)})
    return rows


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    add_plan_flags(parser)
    parser.add_argument("--cards", type=int, nargs="+", default=[8])
    parser.add_argument("--requests-a-card", type=float, nargs="+", default=[1, 16, 128])
    parser.add_argument("--seconds", type=float, default=0.3, help="of decoding for each point, on the cards' clock")
    parser.add_argument("--only", nargs="+", help="these modes, by their names in the results")
    args = parse(parser, model="tiny", draft_model="tiny", cards=[2], requests_a_card=[2], seconds=0.02)
    tables = {f"{cards} cards": best_of_each_mode(args, args.device, cards) for cards in args.cards}
    report(args, tables)
    axes = "each request's tokens/s", "total tokens/s"
    plot(args.plot, [Panel(title, rows, *axes, "mode") for title, rows in tables.items()])


if __name__ == "__main__":
    main()
