"""What the proofs have found, and the choices that follow from it. A feature is a case too, and has variants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from runtime.executor.processes.records import message
from runtime.kernels.interface import EARLY_LAUNCH, PLAIN

GRAPHS = "graphs"
WHOLE_ROUNDS = "whole rounds"
BATCH_INVARIANCE = "batch invariance"
KV_COPIES = "KV copies"
ALL_REDUCE = "all-reduce"
LOADING = "loading"  # This case stands for all that a child does between its proofs.
COMPILING = "compiling"  # This case only prepares for the proofs, and is not reported.
ON = "on"
WITHOUT_EARLY_LAUNCH = "without early launch"
IN_GRAPHS = " in graphs"  # the suffix of an all-reduce that may be captured
COPY_PLACEMENTS = {"CUDA IPC": "process", "copy kernel": "thread"}  # the `dma_placement` of each variant of KV_COPIES

# What an engine does when no variant of a feature has passed.
_WITHOUT = {
    LOADING: "what is not yet proven is off, or runs on PyTorch's slower operations",
    EARLY_LAUNCH: "each kernel waits for the last to end, which slows small batches a little",
    GRAPHS: "Python launches every kernel, which slows small batches several times",
    WHOLE_ROUNDS: "a round runs in parts, and the GPU waits for the host between them",
}
_NOISE = 0.03  # A later variant must be faster than an earlier one by this share.


@message
class Finding(NamedTuple):
    """One variant's proof in one case."""

    case: str
    variant: str
    failure: str = ""  # why the variant must not be used
    is_general: bool = False  # It raced, hung or crashed, so its kernel is trusted in no case of this operation.
    error: float | None = None  # relative to the reference
    seconds: float | None = None
    share_of_limit: float | None = None  # the share that it reaches of the bandwidth or arithmetic that bounds it

    @property
    def kernel(self) -> tuple[str, str]:
        """The operation, and the variant without its launch shape."""
        return self.case.split()[0], self.variant.partition(":")[0]


def by_case(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    grouped = defaultdict(list)
    for finding in findings:
        grouped[finding.case].append(finding)
    return grouped


def distrusted(findings: Iterable[Finding]) -> set[tuple[str, str]]:
    return {finding.kernel for finding in findings if finding.is_general}


def chosen(findings: Sequence[Finding]) -> dict[str, Finding]:
    """Each case's fastest variant among those that passed, or its first if they were not timed."""
    banned = distrusted(findings)
    best: dict[str, Finding] = {}
    for finding in findings:
        if finding.failure or finding.kernel in banned:
            continue
        earlier = best.setdefault(finding.case, finding)
        if finding.seconds and earlier.seconds and finding.seconds < (1 - _NOISE) * earlier.seconds:
            best[finding.case] = finding
    return best


def choices_of(findings: Sequence[Finding]) -> dict[str, str]:
    """The name of each case's variant. A feature that is missing is off."""
    choices = {case: finding.variant for case, finding in chosen(findings).items()}
    if choices.get(GRAPHS) == WITHOUT_EARLY_LAUNCH:
        choices.pop(EARLY_LAUNCH, None)
    return choices


def agreed(findings_by_rank: Sequence[Sequence[Finding]]) -> list[Finding]:
    """One finding for each variant: any rank's failure, or else the first rank's times."""
    merged: dict[tuple[str, str], Finding] = {}
    for findings in findings_by_rank:
        for finding in findings:
            earlier = merged.setdefault((finding.case, finding.variant), finding)
            if (finding.is_general, bool(finding.failure)) > (earlier.is_general, bool(earlier.failure)):
                merged[finding.case, finding.variant] = finding
    return list(merged.values())


def without_a_path(findings: Sequence[Finding]) -> list[Finding]:
    """The last failure of each case that an engine cannot do without, and that no variant has passed."""
    passed = chosen(findings)
    return [own[-1] for case, own in by_case(findings).items() if case not in (*passed, *_WITHOUT, COMPILING)]


def _consequence(failed: Finding, instead: Finding | None) -> str:
    if instead is None:
        return _WITHOUT.get(failed.case, "nothing can take its place")
    if instead.variant == WITHOUT_EARLY_LAUNCH:
        return _WITHOUT[EARLY_LAUNCH]
    if failed.case == ALL_REDUCE and not instead.variant.endswith(IN_GRAPHS):
        return f"{instead.variant} runs outside graphs, which slows small batches several times"
    name = f"{PLAIN}'s own operations run" if instead.variant == PLAIN else f"{instead.variant} runs"
    if failed.seconds and instead.seconds:
        return f"{name} instead, in {instead.seconds / failed.seconds:.2g} times the time"
    if instead.share_of_limit:
        return f"{name} instead, at {instead.share_of_limit:.0%} of the card's limit"
    return f"{name} instead" + (f", in {instead.seconds * 1e6:.0f} µs" if instead.seconds else "")


def fallbacks(findings: Sequence[Finding]) -> Iterator[str]:
    """A line for each kernel or feature that failed, with what takes its place and what that costs."""
    passed = chosen(findings)
    failures = defaultdict(list)
    for finding in findings:
        if finding.failure:
            failures[finding.kernel].append(finding)
    for first, *others in failures.values():
        what = first.case if first.variant == ON else f"{first.variant} ({first.case})"
        more = f", and {len(others)} more of its proofs failed" if others else ""
        yield f"{what} failed its proof: {first.failure}{more}; {_consequence(first, passed.get(first.case))}"
