"""The child that proves one rank. It goes through the rank's start-up to find its cases, and then proves each."""

import gc
from functools import partial

import torch

from runtime.executor.processes import watchdog
from runtime.executor.processes.channel import Line
from runtime.executor.proofs.attempts import Assignment, Attempts
from runtime.executor.proofs.features import ModelProofs, SwitchedRecorder, prove_copies, prove_early_launch
from runtime.executor.proofs.findings import (
    BATCH_INVARIANCE,
    COPY_PLACEMENTS,
    GRAPHS,
    KV_COPIES,
    ON,
    WHOLE_ROUNDS,
    WITHOUT_EARLY_LAUNCH,
    choices_of,
    without_a_path,
)
from runtime.executor.proofs.kernels import KernelProofs
from runtime.executor.proofs.site import Site
from runtime.executor.proofs.stand_in import CaseCollector, load_stand_in
from runtime.kernels import kernels_for
from runtime.kernels.cases import Case
from runtime.kernels.interface import EARLY_LAUNCH, Kernels
from runtime.model.graphs import Replay, cuda_recorder
from runtime.model.runner import computing_on


def run_once(run: Replay) -> Replay:
    """A recorder that only runs the work, as one does before it captures."""
    run()
    return run


class _Rehearsal:
    def __init__(self, attempts: Attempts, assignment: Assignment) -> None:
        self._attempts = attempts
        self._spec, self._placement, _ = assignment
        self._device = torch.device(self._placement.device)
        self._on_gpu = self._device.type == "cuda"
        self._has_graphs = self._on_gpu and not self._spec.enforce_eager and self._kernels().can_be_captured

    def _kernels(self, choices: dict[str, str] | None = None) -> Kernels:
        return kernels_for(self._device, numerics=self._spec.numerics, choices=choices)

    def run(self) -> None:
        spec = self._spec
        collector = CaseCollector(self._kernels())
        with watchdog.within(watchdog.START_SECONDS):
            record = run_once if self._has_graphs else None
            block = load_stand_in(spec, self._placement, collector, record).runner.cache.layout.block
        gc.collect()
        if self._kernels().launches_early:
            self._attempts.passes(EARLY_LAUNCH, ON, partial(prove_early_launch, self._device))
        site = Site(self._device, spec.model.context, spec.limits.max_num_seqs, spec.limits.max_num_batched_tokens)
        KernelProofs(self._attempts, site, spec.model.dtype, spec.numerics).prove(list(collector.cases))
        del site
        if not without_a_path(self._attempts.findings):
            self._prove_model(list(collector.cases))
        if spec.host_tokens and self._on_gpu:
            wanted_first = sorted(COPY_PLACEMENTS.items(), key=lambda each: each[1] != spec.dma_placement)
            for name, placement in wanted_first:
                if self._attempts.passes(KV_COPIES, name, partial(prove_copies, block, self._device, placement)):
                    break

    def _model_proofs(self, choices: dict[str, str], has_graphs: bool) -> ModelProofs:
        gc.collect()
        recorder = SwitchedRecorder(cuda_recorder(self._device)) if has_graphs else None
        with watchdog.within(watchdog.START_SECONDS):
            model = load_stand_in(self._spec, self._placement, self._kernels(choices), recorder)
        return ModelProofs(model, recorder, self._spec)

    def _uncapturable(self, cases: list[Case], choices: dict[str, str]) -> str | None:
        for case in cases:
            for variant in self._kernels().variants(case):
                if variant.name == choices[str(case)] and not variant.can_be_captured:
                    return f"{variant.name}'s {case.operation} cannot be captured"
        return None

    def _with_graphs(self, cases: list[Case]) -> ModelProofs | None:
        """The model with its graphs proven, if they can be."""
        choices = choices_of(self._attempts.findings)
        if cause := self._uncapturable(cases, choices):
            self._attempts.passes(GRAPHS, ON, lambda finding: finding._replace(failure=cause))
            return None
        for variant in (ON, WITHOUT_EARLY_LAUNCH) if EARLY_LAUNCH in choices else (ON,):
            if variant == WITHOUT_EARLY_LAUNCH:
                del choices[EARLY_LAUNCH]
            proofs = self._model_proofs(choices, has_graphs=True)
            if self._attempts.passes(GRAPHS, variant, proofs.graphs, seconds=watchdog.patience()):
                return proofs
            del proofs
        return None

    def _prove_model(self, cases: list[Case]) -> None:
        spec = self._spec
        proofs = self._with_graphs(cases) if self._has_graphs else None
        if proofs and spec.round_depths:
            self._attempts.passes(WHOLE_ROUNDS, ON, proofs.whole_rounds)
        if spec.batch_invariant:
            proofs = proofs or self._model_proofs(choices_of(self._attempts.findings), has_graphs=False)
            self._attempts.passes(BATCH_INVARIANCE, ON, proofs.batch_invariance)


def serve(line: Line, assignment: Assignment) -> None:
    attempts = Attempts(line, assignment.known)
    with computing_on(torch.device(assignment.placement.device)):
        _Rehearsal(attempts, assignment).run()
    attempts.finish()
