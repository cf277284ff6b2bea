"""Gives a rank its findings: from the cache, or else from a rehearsal, and agreed with the other shards."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Sequence

import torch

from runtime.executor.copier import check_migration
from runtime.executor.process_groups import are_on_their_own_gpus
from runtime.executor.proofs.attempts import Assignment, run_child
from runtime.executor.proofs.cache import CachedFindings, machine_of, workload_of
from runtime.executor.proofs.findings import COMPILING, LOADING, Finding, agreed, choices_of, fallbacks, without_a_path
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels import kernels_for

logger = logging.getLogger(__name__)
Exchange = Callable[[str, object], list[str]]  # as `RankGroups.exchange`


def proofs_are_on() -> bool:
    if (setting := os.environ.get("OUTRIDER_PROOFS", "on")) not in ("on", "off"):
        raise ValueError(f"OUTRIDER_PROOFS must be on or off, not {setting!r}")
    return setting == "on"


def interruptions(findings: Sequence[Finding]) -> list[Finding]:
    """The failures that ended the proofs early."""
    return [finding for finding in findings if finding.case == LOADING]


def _is_lasting(findings: Sequence[Finding]) -> bool:
    """Whether the findings would hold on another day, when the card may have memory, or Triton its C compiler."""
    own_kernels = [finding for finding in findings if finding.variant == "Triton"]
    has_triton_run = not own_kernels or not all(finding.failure for finding in own_kernels)
    was_short = any("out of memory" in finding.failure for finding in findings)
    return has_triton_run and not was_short and not interruptions(findings)


class Prover:
    """All of an executor's ranks call the same method together. With `again`, the cache is only written."""

    def __init__(
        self,
        spec: ExecutorSpec,
        placement: RankPlacement,
        device: torch.device,
        identity: str,
        exchange: Exchange,
        again: bool = False,
    ) -> None:
        self._spec = spec
        self._placement = placement._replace(device=str(device), host_fd=None, target_host_fd=None)
        self._identity = identity
        self._exchange = exchange
        self._again = again
        self.machine = machine_of(device, kernels_for(device, numerics=spec.numerics).name)
        self._cached = CachedFindings(self.machine, *workload_of(spec, placement))

    def findings(self) -> list[Finding]:
        if self._spec.host_tokens:
            check_migration(torch.device(self._placement.device))
        own = self._of_this_rank()
        if self._spec.shards == 1:
            return own
        first = self._placement.rank - self._placement.rank % self._spec.shards
        by_shard = self._from_all_ranks("findings", own)[first : first + self._spec.shards]
        findings = agreed(by_shard)
        # If one shard's proofs ended early, what the others passed says nothing of its card.
        return [*(interruptions(findings) or findings), *self._of_collectives()]

    def choices(self) -> dict[str, str]:
        """What an engine is to use. It says what has failed, and raises if nothing can take its place."""
        findings = self.findings()
        again = f"To prove it again, delete {self._cached.path.parent}"
        fatal = without_a_path(findings)
        if self._spec.batch_invariant:  # Invariance has no fallback, so its proofs must have run to their end.
            fatal += interruptions(findings)
        if fatal:
            first = fatal[0]
            raise ValueError(f"{first.case} failed its proof on {self._placement.device}: {first.failure}. {again}")
        if self._placement.rank % self._spec.shards == 0:
            for line in fallbacks(findings):
                logger.warning("warning: on %s, %s. %s", self._placement.device, line, again)
        return choices_of(findings)

    def _from_all_ranks(self, name: str, own: Sequence[Finding]) -> list[list[Finding]]:
        return [[Finding(*fields) for fields in json.loads(text)] for text in self._exchange(name, json.dumps(own))]

    def _read(self, cached: CachedFindings) -> list[Finding] | None:
        return None if self._again else cached.read()

    def _of_this_rank(self) -> list[Finding]:
        if findings := self._read(self._cached):
            return findings
        with self._cached.locked():  # Of the ranks that need the same proof, one makes it and the others read it.
            if findings := self._read(self._cached):
                return findings
            with CachedFindings(self._identity).locked():  # Two proofs on one card would spoil each other's times.
                findings = self._rehearse()
            if _is_lasting(findings):
                self._cached.write(findings)
        return findings

    def _rehearse(self) -> list[Finding]:
        logger.info("proving the kernels on %s; the results are kept for later starts", self._placement.device)
        findings: list[Finding] = []
        is_finished = False
        while not is_finished:
            assignment = Assignment(self._spec, self._placement, findings)
            new, is_finished = run_child("runtime.executor.proofs.rehearsal:serve", assignment, self._spec.fds)
            findings += new
        return [finding for finding in findings if finding.case != COMPILING]

    def _of_collectives(self) -> list[Finding]:
        identities = self._exchange("identities to prove", self._identity)
        if not are_on_their_own_gpus(identities):
            return []
        spec = self._spec
        layout = spec.shards, spec.model.hidden_size, spec.model.dtype_name, spec.batch_invariant, self._placement.rank
        cached = CachedFindings(self.machine, identities, layout)
        if all(stored := self._from_all_ranks("stored collectives", self._read(cached) or [])):
            return agreed(stored)
        fds = [] if self._placement.store_fd is None else [self._placement.store_fd]
        findings: list[Finding] = []
        for turn in itertools.count():
            assignment = Assignment(spec, self._placement._replace(store_prefix=f"proofs {turn}"), findings)
            new, is_finished = run_child("runtime.executor.proofs.collectives:serve", assignment, fds)
            findings = agreed(self._from_all_ranks(f"collectives {turn}", [*findings, *new]))
            have_all_finished = set(self._exchange(f"collectives finished {turn}", is_finished)) == {"True"}
            if have_all_finished or interruptions(findings):
                break
        if _is_lasting(findings):
            cached.write(findings)
        return findings
