"""Steady decoding in each mode's best layout of some EMULATED cards, beside `outrider plan`'s figure."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from bench.common import Row, exactly, parse, parser_for, random_prompts, report
from bench.pace import steady
from bench.plans import add_plan_flags, options_for, question_of
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import listed_devices
from runtime.planning.plots import Panel, plot
from runtime.planning.question import Question
from runtime.planning.search import Goal, Prediction, Search

_LONGEST = 2048  # No request ends while it is timed.
_SHARE = "tokens/s, over the best without a head"
_HEAD_MODE = "{}, in its best layout"


def measure(args: argparse.Namespace, options: EngineOptions, requests: int) -> Row:
    with closing(Frontend(replace(options, max_model_len=args.prompt_tokens + _LONGEST))) as frontend:
        pace = steady(frontend, random_prompts(requests, args.prompt_tokens), exactly(_LONGEST), args.seconds)
        stats = frontend.stats()
    guessed = stats["ahead_hits"] + stats["ahead_misses"]
    row: Row = {"tokens/s": pace.tokens_per_second, "each request's": pace.tokens_per_second / requests}
    return row | {"busy": pace.busy_share, "hit rate": stats["ahead_hits"] / guessed if guessed else None}


def chosen(args: argparse.Namespace, ranking: list[Prediction]) -> Iterator[Prediction]:
    """The best layout of each mode, or of each mode or layout that `--only` names."""
    for name in args.only or dict.fromkeys(each.layout.mode for each in ranking):
        yield from [each for each in ranking if name in (each.layout.mode, each.layout.name)][:1]


def with_a_head(args: argparse.Namespace, device: str, cards: int) -> Callable[[int], Row]:
    """Gives the plan's best layout with the `--head`, for a number of requests."""
    own = argparse.Namespace(**vars(args) | {"draft_model": args.head, "acceptance": args.head_acceptance})
    question = question_of(own, device, cards)
    search = question.search(cards)

    def best_for(requests: int) -> Row:
        best = next(each for each in search.rank(Goal(requests))[0] if each.layout.draft_model)
        return row_of(own, question, search, best, requests) | {"mode": _HEAD_MODE.format(args.head)}

    return best_for


def row_of(args: argparse.Namespace, question: Question, search: Search, best: Prediction, requests: int) -> Row:
    layout = best.layout
    row: Row = {"requests": requests, "mode": layout.mode, "layout": layout.name, "depth": layout.depth or None}
    row["planned"] = search.decoding_rate(layout, requests)
    return row if args.only_plan else row | measure(args, options_for(args, question, best), requests)


def compare(args: argparse.Namespace, device: str, cards: int) -> list[Row]:
    """Each layout runs with the options that the plan finds best for that many requests."""
    question = question_of(args, device, cards)
    search = question.search(cards)
    best_with_a_head = with_a_head(args, device, cards) if args.head else None
    rate = "planned" if args.only_plan else "tokens/s"
    rows = []
    for requests in args.requests or [max(1, round(cards * each)) for each in args.requests_a_card]:
        ranking, _ = search.rank(Goal(requests))
        if len(set(search.hardware.devices)) > 1:
            ranking = [each for each in ranking if len(each.layout.devices) == cards]
        own = [row_of(args, question, search, best, requests) for best in chosen(args, ranking)]
        best_rate = max(row[rate] for row in own)
        own += [best_with_a_head(requests)] if best_with_a_head else []
        rows += [row | {_SHARE: row[rate] / best_rate} for row in own]
    return rows


def panels_of(args: argparse.Namespace, tables: dict[str, list[Row]]) -> list[Panel]:
    """A head is so far ahead that the modes could not be told apart beside it, so it has panels of its own."""
    of_modes, of_the_head = [], []
    for title, rows in tables.items():
        with_the_head = [row for row in rows if row["mode"] == _HEAD_MODE.format(args.head)]
        of_modes.append(Panel(title, [row for row in rows if row not in with_the_head], "requests", _SHARE, "mode"))
        drafting_ahead = [row for row in rows if row["mode"] == "a pool drafting ahead"]
        of_the_head.append(Panel("the same, with a head", with_the_head + drafting_ahead, "requests", _SHARE, "mode"))
    return of_modes + of_the_head if args.head else of_modes


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    add_plan_flags(parser)
    parser.add_argument("--also", nargs="+", default=[], metavar="DEVICE", help="further kinds of card, in turn")
    parser.add_argument("--cards", type=int, nargs="+", default=[8], help="unless the device is a list")
    parser.add_argument("--requests-a-card", type=float, nargs="+", default=[1, 16, 128])
    parser.add_argument("--requests", type=int, nargs="+", help="in all, in place of --requests-a-card")
    parser.add_argument("--seconds", type=float, default=0.3, help="of decoding for each point, on the cards' clock")
    parser.add_argument("--only", nargs="+", help="these modes or layouts, by their names in the results")
    parser.add_argument("--head", help="a further drafter, such as qwen3-8b-dflash, to set beside the best layout")
    parser.add_argument("--head-acceptance", type=float, default=0.86, help="scripted; 6.5 tokens a round at depth 15")
    parser.add_argument("--only-plan", action="store_true", help="run nothing")
    args = parse(parser, model="tiny", draft_model="tiny", cards=[2], requests_a_card=[2], seconds=0.02)
    tables = {}
    for device in (args.device, *args.also):
        for cards in [len(listed_devices(device))] if "," in device else args.cards:
            title = f"{args.model} on {cards} × {device}" + ", as planned" * args.only_plan
            tables[title] = compare(args, device, cards)
    report(args, tables)
    plot(args.plot, panels_of(args, tables), log_x=True)


if __name__ == "__main__":
    main()
