"""Runs proofs in a child process, which is replaced whenever one of them hangs or crashes it."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

from runtime.errors import GaveUp
from runtime.executor.processes import watchdog
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.child import Child
from runtime.executor.processes.records import message
from runtime.executor.processes.supervisor import Supervisor
from runtime.executor.proofs.findings import LOADING, ON, Finding, distrusted
from runtime.executor.spec import ExecutorSpec, RankPlacement

_NAME = "the process"


@message
class Assignment(NamedTuple):
    spec: ExecutorSpec
    placement: RankPlacement
    known: Sequence[Finding]  # what earlier children have found


@message
class Starting(NamedTuple):
    """The child is about to prove this. It waits for the echo, so that a crash is never blamed on another proof."""

    case: str
    variant: str


@message
class Finished(NamedTuple):
    """The child has nothing more to prove."""


class Outcome(NamedTuple):
    findings: list[Finding]  # the new ones
    is_finished: bool


def run_child(entry: str, assignment: Assignment, fds: Iterable[int]) -> Outcome:
    """Runs a child until it finishes, or fails within a proof. A failure outside of any is final."""
    supervisor = Supervisor()
    findings: list[Finding] = []
    started: Starting | None = None
    try:
        team = supervisor.add(lambda: [Child(_NAME, entry, assignment, list(fds))], replaceable=False)
        while True:
            supervisor.wait(None)
            for _, record in team.take_news():
                if isinstance(record, Finished):
                    return Outcome(findings, True)
                started = record if isinstance(record, Starting) else None
                if isinstance(record, Finding):
                    findings.append(record)
                team.members[0].send(record)
    except GaveUp as failure:
        cause = str(failure).removeprefix(f"{_NAME} failed: ")
        case, variant = started or (LOADING, ON)
        lost = Finding(case, variant, cause, is_general=True)
        return Outcome([*findings, lost], is_finished=started is None)
    finally:
        supervisor.close()


class Attempts:
    """The child's end. It skips what is known already, so a new child goes on where the last one failed."""

    def __init__(self, line: Line, known: Sequence[Finding]) -> None:
        self._line = line
        self.findings = list(known)
        logging.disable(logging.WARNING)  # The engine's own loading gives the same warnings.

    def _tell(self, record: object) -> None:
        """Sends a record, and waits for the parent's echo of it."""
        self._line.send(record)
        while not self._line.receive():
            readable([self._line])

    def record(self, finding: Finding) -> None:
        self._tell(finding)
        self.findings.append(finding)

    def passes(self, case: str, variant: str, prove: Callable[[Finding], Finding], seconds: float = 0) -> bool:
        """Whether a variant passes. `prove` fills in a blank finding, within `seconds` beyond the usual patience."""
        blank = Finding(case, variant)
        if blank.kernel in distrusted(self.findings):
            return False
        for known in self.findings:
            if known.case == case and known.variant == variant:
                return not known.failure
        self._tell(Starting(case, variant))
        with watchdog.within(watchdog.patience() + seconds):
            finding = prove(blank)
        self.record(finding)
        return not finding.failure

    def finish(self) -> NoReturn:
        self._line.send(Finished())
        while True:  # An exit could be noticed before that message is.
            time.sleep(60)
