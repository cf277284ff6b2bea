"""SIMULATED pools: the production planner on a latency profile, with scripted acceptance."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from bench.common import Row, parse, parser_for, report
from bench.pool_profile import PoolProfile
from bench.simulator import Scenario, Simulation
from runtime.planning.plots import Panel, plot

PAPER_PROFILE = Path(__file__).parent / "profiles/nebulasd-rtx4090.json"
_STEADY = Scenario((2, 2), 512, prefill=False, window=(1, 2.5))
_PUBLISHED = [
    (1109, replace(_STEADY, workers=(4, 4), policy="colocated")),
    (1273, replace(_STEADY, policy="paired")),
    (None, replace(_STEADY, policy="runtime.pool.policies:PairedTwoCohorts")),
    (2219, _STEADY),
    (17408, replace(_STEADY, workers=(3, 16), requests=2048, batches=(512, 32))),
    (39680, replace(_STEADY, workers=(8, 40), requests=4800, batches=(512, 24))),
    (139264, replace(_STEADY, workers=(24, 128), requests=16384, batches=(512, 32))),
]
_DRIVER_MICROSECONDS = 113  # `outrider bench pool --measure driver` gave this on the host of docs/performance.md.
_FIGURE_10 = {128: 1813, 256: 1626, 512: 1147}


def simulate(profile: PoolProfile, scenario: Scenario) -> Row:
    started = time.perf_counter()
    outcome = Simulation(profile, scenario).run()
    return {
        "policy": scenario.policy.rpartition(":")[2],
        "workers": "{}+{}".format(*scenario.workers),
        "requests": scenario.requests,
        "rounds/s": outcome.rounds_per_second,
        "tokens/s": outcome.tokens_per_second,
        "utilisation": outcome.utilisation,
        "service": outcome.service,
        "batches": "{:.0f}, {:.0f}".format(*outcome.mean_batch),
        "KV wait ms": "{:.1f}, {:.1f}".format(*(1e3 * wait for wait in outcome.kv_wait)),
        "H2D GB": outcome.h2d_bytes / 1e9,
        "planning ms a batch": 1e3 * outcome.planning_seconds,
        "took s": time.perf_counter() - started,
    }


def paper(args: argparse.Namespace, profile: PoolProfile) -> None:
    rates = [
        {
            **simulate(profile, replace(scenario, driver_seconds=args.driver_us / 1e6)),
            "with a free driver": simulate(profile, scenario)["rounds/s"],
            "published": rate,
        }
        for rate, scenario in _PUBLISHED[: 1 if args.tiny else None]
    ]
    growth = []
    for residency in (False, True):
        for tokens, rate in _FIGURE_10.items():
            scenario = Scenario(
                (2, 2),
                8 if args.tiny else 512,
                prompt_tokens=16,
                new_tokens=tokens,
                prefill=False,
                ideal_copies=False,
                residency=residency,
                kv_tokens=args.kv_tokens,
                driver_seconds=args.driver_us / 1e6,
            )
            growth.append(
                {
                    "residency": "on" if residency else "off",
                    "new tokens": tokens,
                    **simulate(profile, scenario),
                    "published": None if residency else rate,
                }
            )
    report(args, {"Simulated: Tables 1 and 6, ideal copies": rates, "Simulated: figure 10, limited link": growth})
    plot(
        args.plot,
        [Panel("A simulated pool, as its KV grows", growth, "new tokens", "rounds/s", "residency")],
        log_x=True,
    )


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument(
        "--profile", type=Path, default=PAPER_PROFILE, help="from bench.pool --save-profile; default: the paper's"
    )
    parser.add_argument("--paper", action="store_true", help="the paper's Tables 1 and 6 and figure 10")
    parser.add_argument("--workers", type=int, nargs=2, default=[2, 2], metavar=("DRAFT", "TARGET"))
    parser.add_argument("--batches", type=int, nargs=2, default=[128, 32], metavar=("DRAFT", "TARGET"))
    parser.add_argument(
        "--policies", nargs="+", default=["pooled", "paired", "colocated"], help="colocated gets as many devices"
    )
    parser.add_argument("--requests", type=int, nargs="+", default=[64, 128, 256, 384, 512, 768])
    parser.add_argument("--arrivals", type=float, help="Poisson, a second; default: all at once")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--length-spread", type=float, default=0.0, help="lengths vary by this share either way")
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--acceptance", type=float, default=0.6)
    parser.add_argument("--copies", default="ideal", choices=["ideal", "limited"])
    parser.add_argument("--residency", default="on", choices=["on", "off"])
    parser.add_argument("--kv-tokens", type=int, help="of each worker; default: room for every request")
    parser.add_argument(
        "--driver-us", type=float, help=f"CPU for a request's round; default: the profile's, or {_DRIVER_MICROSECONDS}"
    )
    args = parse(parser, requests=[8, 16], new_tokens=16)
    profile = PoolProfile.read(args.profile)
    if args.driver_us is None:
        args.driver_us = 1e6 * profile.driver_seconds if profile.driver_seconds else _DRIVER_MICROSECONDS
    if args.paper:
        return paper(args, profile)
    rows = []
    for policy in args.policies:
        if policy == "paired" and args.workers[0] != args.workers[1]:
            parser.error("paired needs as many draft workers as target workers")
        drafts, targets = (sum(args.workers),) * 2 if policy == "colocated" else args.workers
        base = Scenario(
            (drafts, targets),
            0,
            tuple(args.batches),
            policy,
            args.depth,
            args.acceptance,
            args.prompt_tokens,
            args.new_tokens,
            args.length_spread,
            args.arrivals,
            driver_seconds=args.driver_us / 1e6,
        )
        base = replace(
            base, ideal_copies=args.copies == "ideal", residency=args.residency == "on", kv_tokens=args.kv_tokens
        )
        rows += [simulate(profile, replace(base, requests=count)) for count in args.requests]
    report(args, {f"Simulated, acceptance scripted at {args.acceptance}. {profile.source}": rows})
    return plot(
        args.plot,
        [Panel(f"Simulated {y}", rows, "requests", y, "policy") for y in ("rounds/s", "utilisation", "service")],
    )


if __name__ == "__main__":
    main()
