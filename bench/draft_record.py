"""Records where a target's tokens rank among a draft model's, for emulated cards to script their drafts by."""

import argparse
from array import array
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from bench.common import SMOL, model_options, parse, parser_for, prompt_of, random_prompts, read_prompts, report
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.engine.step_engine import StepEngine
from runtime.executor.emulated.drafts import RANKS, DraftRecord
from runtime.executor.in_process import InProcessExecutor
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.drafters.head import Head
from runtime.model.runner import computing_on
from runtime.model.sampling.sampler import LOGIT_ROWS, noise_key, settings_of
from runtime.model.staging import upload
from runtime.sequences.sequence import Sequence

_ROUND_TOKENS = 3  # about as many as a round commits


def answers(args: argparse.Namespace, frontend: Frontend) -> list[Sequence]:
    """The target's own answers, by plain decoding."""
    rows = read_prompts(args.prompts)[: args.count] if args.prompts else random_prompts(args.count, 16)
    requests = [
        frontend.intake.prepare(
            prompt_of(row), SamplingParams(temperature=args.temperature, max_tokens=args.new_tokens, seed=seed)
        )
        for seed, row in enumerate(rows)
    ]
    for request in requests:
        frontend.submit(request)
    while frontend.busy:
        frontend.step()
    return [request.samples[0].sequence for request in requests]


def ranks_in(answer: Sequence, model: DraftModel) -> Iterator[tuple[float, int]]:
    """For each token of an answer: the drafter's confidence, and the token's rank under the noise that they share."""
    drafter = model.runner
    tokens = answer.tokens[: drafter.stage.config.context + 1]
    inputs = [min(token, drafter.stage.config.vocab_size - 1) for token in tokens[:-1]]
    (tables,) = drafter.scratch_tables([len(inputs)])
    starts = [*range(0, answer.prompt_len - 1, LOGIT_ROWS), *range(answer.prompt_len - 1, len(inputs), _ROUND_TOKENS)]
    for start, end in pairwise([*starts, len(inputs)]):
        # As in an engine, the draft vocabulary takes in the committed tokens, and not those that are yet to be guessed.
        model.cover(tokens[max(0, start - LOGIT_ROWS) : start + 1])
        chunk = drafter.scratch_chunk(tables, inputs[start:end], start)
        hidden = drafter.forward([chunk])
        if not (positions := range(max(start + 1, answer.prompt_len), chunk.end + 1)):
            continue
        settings = b"".join(settings_of(answer.rule, noise_key(answer.rule.noise_seed, each)) for each in positions)
        with drafter.stage.kernels.computing():
            logits = drafter.stage.logits(hidden[-len(positions) :])
            on_device = upload(array("i", settings), drafter.device).view(len(positions), -1)
            none_left_out = on_device.new_full((len(positions),), -1)
            ranked, probabilities = drafter.stage.rank_drafts(logits, on_device, RANKS, none_left_out)
        for position, own, confidence in zip(positions, ranked.tolist(), probabilities[:, 0].tolist(), strict=True):
            yield confidence, [*own, tokens[position]].index(tokens[position])


def record(args: argparse.Namespace) -> DraftRecord:
    """The drafter is loaded as an engine loads it, so it has its usual quantisation and draft vocabulary."""
    options = EngineOptions(
        **model_options(args.model), device=args.device, draft_model=args.draft_model, num_speculative_tokens=0
    )
    with closing(Frontend(options)) as frontend:
        engine = frontend.engine
        if options.emulated or not (isinstance(engine, StepEngine) and isinstance(engine.executor, InProcessExecutor)):
            raise SystemExit("a record needs one real device")
        drafter = engine.executor.rank.loaded_model.drafter
        if drafter is None or isinstance(drafter, Head):
            raise SystemExit(f"a record needs a whole model to draft, and {args.draft_model} is none")
        positions: list[tuple[float, int]] = []
        for answer in answers(args, frontend):
            with computing_on(drafter.runner.device):
                positions += ranks_in(answer, drafter)
    source = f"{args.draft_model} drafting for {args.model} at temperature {args.temperature:g}"
    return DraftRecord.of(f"{source}: {len(positions)} positions", *zip(*positions, strict=True))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("1.7B"))
    parser.add_argument("--draft-model", default=SMOL.format("135M"))
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages; default: random tokens")
    parser.add_argument("--count", type=int, default=128, help="of the first prompts")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--out", type=Path, help="the record; default: draft-record.json beside --json, or here")
    args = parse(parser, model="tiny", draft_model="tiny", count=2, new_tokens=16)
    made = record(args)
    made.write(out := args.out or (args.json or Path("record")).with_name("draft-record.json"))
    within = made.runners_up().cumsum()
    summary = {"acceptance": made.acceptance} | {f"a miss is within {n}": float(within[n - 1]) for n in (1, 3, 8)}
    calibration = [
        {"confidence": confidence, "right": row[0] / sum(row)}
        for confidence, row in zip(made.confidences, made.ranks, strict=True)
    ]
    report(args, {f"{made.source}, written to {out}": [summary], "Calibration": calibration})


if __name__ == "__main__":
    main()
