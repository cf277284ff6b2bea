"""Proves each variant of each case against the reference, and times it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from triton.errors import TritonError

from runtime.errors import first_line
from runtime.executor.processes import watchdog
from runtime.executor.proofs.attempts import Attempts
from runtime.executor.proofs.findings import COMPILING, ON, Finding, choices_of
from runtime.executor.proofs.measuring import (
    Results,
    ceilings_of,
    compared,
    differ,
    effort_on,
    hold_up,
    repeated,
    seconds_each,
)
from runtime.executor.proofs.site import Site
from runtime.executor.proofs.trials import REFERENCE, TRIALS, Trial
from runtime.kernels import kernels_for
from runtime.kernels.cases import Case
from runtime.kernels.interface import EARLY_LAUNCH, PLAIN, Kernels, Numerics, Variant
from runtime.model.runner import computing_on

_FP8_TOLERANCE = 0.1  # FP8 keeps 4 bits of each activation.
_QUEUEING_SECONDS = 0.005  # Runs that are launched within this time overlap as they would in a graph.
_MOST_COMPILING_THREADS = 12


def timed(finding: Finding, trial: Trial[Any], kernels: Kernels, variant: Variant, dtype: torch.dtype) -> Finding:
    device = trial.site.device
    count = 1 if variant.name == PLAIN else effort_on(device).timed_calls
    calls = [partial(trial.run, variant.run, trial.cold_arguments(kernels)) for _ in range(count)]
    seconds = seconds_each(calls, device)
    least = ceilings_of(device, dtype).least_seconds(trial.bytes_moved, trial.flops)
    return finding._replace(seconds=seconds, share_of_limit=least / seconds)


class CaseProof:
    def __init__(self, case: Case, kernels: Kernels, site: Site, dtype: torch.dtype) -> None:
        self._case = case
        self._kernels = kernels
        self._site = site
        self._dtype = dtype

    @cached_property
    def _trial(self) -> Trial[Any]:
        torch.manual_seed(0)
        return TRIALS[type(self._case)](self._case, self._site)

    @cached_property
    def _expected(self) -> Results:
        return self._trial.results(getattr(REFERENCE, self._case.operation), REFERENCE)

    def _run(self, variant: Variant, trial: Trial[Any]) -> Results:
        return trial.run(variant.run, trial.arguments(self._kernels))

    def prove(self, variant: Variant, same_bits_as: Variant | None, finding: Finding) -> Finding:
        trial = self._trial
        try:
            results = trial.results(variant.run, self._kernels)
        except TritonError as error:  # It was never launched, so the process is none the worse.
            return finding._replace(failure=f"it cannot be compiled for this card: {first_line(error)}")
        tolerance = _FP8_TOLERANCE if variant.rounds_to_fp8 else trial.tolerance
        finding = compared(finding, results, self._expected, tolerance)
        if variant.name != PLAIN:
            hold_up(self._site.device, _QUEUEING_SECONDS)
            finding = repeated(finding, partial(self._run, variant, trial), effort_on(self._site.device).repeats)
        if same_bits_as and not finding.failure:
            large = trial.enlarged()
            if differ(self._run(variant, large), self._run(same_bits_as, large)):
                finding = finding._replace(failure=f"its bits are not those of {same_bits_as.name}")
        return timed(finding, trial, self._kernels, variant, self._dtype)


class KernelProofs:
    def __init__(self, attempts: Attempts, site: Site, dtype: torch.dtype, numerics: Numerics) -> None:
        self._attempts = attempts
        self._site = site
        self._dtype = dtype
        self._numerics = numerics

    def _kernels(self, choices: dict[str, str] | None) -> Kernels:
        return kernels_for(self._site.device, numerics=self._numerics, choices=choices)

    def prove(self, cases: Sequence[Case]) -> None:
        cases = sorted(cases, key=lambda case: list(TRIALS).index(type(case)))
        if self._site.device.type == "cuda":
            self._attempts.passes(COMPILING, ON, partial(self._compile, cases), watchdog.START_SECONDS)
        # A kernel that races in a late case loses the early ones too, so a second pass finds those a fallback.
        for case in (*cases, *cases):
            self._prove_case(case)

    def _prove_case(self, case: Case) -> None:
        kernels = self._kernels(choices_of(self._attempts.findings))
        proof = CaseProof(case, kernels, self._site, self._dtype)

        def passes(variant: Variant, same_bits_as: Variant | None = None) -> bool:
            return self._attempts.passes(str(case), variant.name, partial(proof.prove, variant, same_bits_as))

        variants = kernels.variants(case)
        plain = variants.pop() if variants[-1].name == PLAIN else None
        if self._numerics.batch_invariant:
            *others, last = variants  # The last is the same in every batch, so the others must have its bits.
            if passes(last):
                for variant in others:
                    passes(variant, same_bits_as=last)
            return
        for variant in variants:
            passes(variant)
        if plain and str(case) not in choices_of(self._attempts.findings):
            passes(plain)

    def _compile(self, cases: Sequence[Case], finding: Finding) -> Finding:
        """Runs every variant once, on several threads, since compiling them one by one would take a minute.

        If that hangs or crashes, the next child goes without it, and finds the variant that is to blame.
        """
        site = self._site
        early_launch = {EARLY_LAUNCH: ON} if EARLY_LAUNCH in choices_of(self._attempts.findings) else {}
        first_variants = {str(case): self._kernels(None).variants(case)[0].name for case in cases}
        kernels = self._kernels(early_launch | first_variants)

        def run_variants(case: Case) -> None:
            with computing_on(site.device), watchdog.within(2 * watchdog.patience()):
                trial = TRIALS[type(case)](case, site)
                for variant in kernels.variants(case)[:-1]:
                    with suppress(TritonError):
                        trial.run(variant.run, trial.arguments(kernels))
                torch.cuda.synchronize()

        with ThreadPoolExecutor(min(_MOST_COMPILING_THREADS, len(os.sched_getaffinity(0)))) as threads:
            list(threads.map(run_variants, reversed(cases)))
        return finding
