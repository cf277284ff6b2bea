"""A ranking of layouts, as text with the commands to run."""

import shlex

from runtime.planning.layouts import Prediction, Workload
from runtime.planning.profile import Profile


def _commands(best: Prediction, profile: Profile, model_flags: list[str], devices: int) -> list[str]:
    flags = shlex.join([*model_flags, *best.flags])
    job = f"python -m runtime.generate {flags} --max-num-seqs {best.batch} -i prompts.jsonl"
    if best.replicas == 1:
        return [f"{job} -o out.jsonl"]
    each, lines = devices // best.replicas, []
    for index in range(best.replicas):
        gpus = ",".join(str(index * each + offset) for offset in range(each))
        place = (
            f"OMP_NUM_THREADS={profile.cpu_threads * each}" if profile.cpu_threads else f"CUDA_VISIBLE_DEVICES={gpus}"
        )
        lines.append(f"{place} {job} --shard {index}/{best.replicas} -o out-{index}.jsonl &")
    return lines


def advise(
    ranking: list[Prediction], profile: Profile, workload: Workload, devices: int, model_flags: list[str]
) -> str:
    rows = [("layout", "tokens/s", "decoding", "batch", "bottleneck", "extrapolated", "flags")]
    for each in ranking:
        name = each.name + f", {each.replicas} replicas" * (each.replicas > 1)
        rates = (f"{rate:,.1f}" for rate in (each.tokens_per_second, each.decode_rate))
        rows.append(
            (
                name,
                next(rates),
                next(rates),
                str(each.batch),
                str(each.bottleneck),
                "; ".join(each.extrapolated) or "no",
                shlex.join(each.flags),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    best = ranking[0]
    speculates = "--adapter" in best.flags or "--draft-model" in best.flags
    verdict = f"{best.name[0].upper()}{best.name[1:]} wins" + (
        "." if speculates else "; no speculative mode that was considered is faster here."
    )
    return "\n".join(
        [
            f"Predicted for {profile.model} on {devices} device(s), from a profile of {profile.hardware}: "
            f"{workload.concurrency} requests at once, {workload.prompt_tokens} + {workload.new_tokens} tokens each.",
            "",
            *("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows),
            "",
            f"{verdict} To run it:",
            *(f"  {line}" for line in _commands(best, profile, model_flags, devices)),
        ]
    )
