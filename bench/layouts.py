"""Every way to use the same EMULATED cards: total tokens/s against each request's, beside `runtime.plan`'s figure."""

import argparse
from collections.abc import Iterator
from contextlib import closing

from bench.common import Row, exactly, model_path, parse, parser_for, random_prompts, report
from bench.pace import slowed, steady, with_tokenizer
from bench.plots import Panel, plot
from runtime.api.flags import Parser, add_flags, given
from runtime.api.frontend import Frontend
from runtime.engine.config.groups import SCRIPTED
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.model.loading.describe import load_config
from runtime.pipeline.adapter import AdapterConfig
from runtime.planning.emulated import emulated_profile
from runtime.planning.layouts import LayoutPredictor, Prediction, Workload


def rivals(args: argparse.Namespace, cards: int, requests: int, slowdown: float) -> Iterator[tuple[str, Prediction]]:
    """Each kind of layout, as `runtime.plan` would set it up for that many requests."""
    options = EngineOptions(model_path(args.model), device=slowed(args.device, slowdown), load_format="dummy")
    config = config_for(options)
    draft = load_config(model_path(args.draft_model), load_format="dummy")
    context = args.prompt_tokens + 32
    profile = emulated_profile(options, config, cards, context, draft)
    adapter = SCRIPTED, AdapterConfig.scripted(config, 2, args.acceptance)
    ranking, _ = LayoutPredictor(profile, config, Workload(requests, context, 1, args.acceptance), draft, adapter).rank(
        cards
    )
    kinds = {
        "plain replicas": "plain decoding",
        "speculating replicas": "draft model",
        "TP": f"TP {cards}",
        "TP with a draft": f"draft model × TP {cards}",
        "SP, in pairs": "SP 2",
    }
    for kind, name in kinds.items():
        yield kind, next(each for each in ranking if each.name == name)
    yield (
        "the best pool",
        max((each for each in ranking if each.name.startswith("pool")), key=lambda each: each.decode_rate),
    )


def measure(args: argparse.Namespace, prediction: Prediction, requests: int, slowdown: float) -> float:
    """Runs the flags that the plan prints. Returns tokens a second, on the cards' own clock."""
    parser = Parser("bench.layouts", None)
    add_flags(parser, EngineOptions, "engine")
    flags = [
        f"--model={with_tokenizer(args.model)}",
        f"--device={slowed(args.device, slowdown)}",
        "--load-format=dummy",
    ]
    flags += [f"--scripted-acceptance={args.acceptance}", f"--max-num-seqs={prediction.batch}", "--max-model-len=1024"]
    options = EngineOptions(**given(parser.parse_args([*flags, *prediction.flags]), EngineOptions))
    with closing(Frontend(options)) as frontend:
        pace = steady(frontend, random_prompts(requests, args.prompt_tokens), exactly(512), args.seconds * slowdown)
    return pace.tokens_per_second * slowdown


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    parser.set_defaults(device="emulated:h100")
    parser.add_argument("--model", default="qwen3-8b", help="a bundled shape")
    parser.add_argument("--draft-model", default="qwen3-0.6b")
    parser.add_argument("--acceptance", type=float, default=0.7, help="scripted, for draft models and adapters alike")
    parser.add_argument("--cards", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--requests-a-card", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--slowdown-a-card", type=float, default=3.0, help="so that this machine's cores keep up")
    parser.add_argument("--seconds", type=float, default=0.3, help="of decoding for each point, on the cards' clock")
    parser.add_argument("--only", nargs="+", help="these layouts, by their names in the results")
    args = parse(parser, model="tiny", draft_model="tiny", cards=[2], requests_a_card=[2], seconds=0.02)
    tables: dict[str, list[Row]] = {}
    for cards in args.cards:
        slowdown = cards * args.slowdown_a_card
        rows = tables[f"{cards} emulated cards, clock slowed {slowdown:g}×"] = []
        for requests in (cards * each for each in args.requests_a_card):
            for kind, prediction in rivals(args, cards, requests, slowdown):
                if args.only and kind not in args.only:
                    continue
                rate = measure(args, prediction, requests, slowdown)
                row: Row = {"layout": kind, "requests": requests, "total tokens/s": rate}
                row |= {"each request's tokens/s": rate / requests, "planned": prediction.decode_rate}
                flags = " ".join(flag.removeprefix("--") for flag in prediction.flags if "=" in flag)
                flags += f" ({prediction.name}, batch {prediction.batch})"
                rows.append(row | {"error %": 100 * (prediction.decode_rate / rate - 1), "flags": flags})
    report(args, tables)
    plot(
        args.plot,
        [Panel(title, rows, "each request's tokens/s", "total tokens/s", "layout") for title, rows in tables.items()],
    )


if __name__ == "__main__":
    main()
