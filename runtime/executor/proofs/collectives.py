"""The child that proves the all-reduces. One runs beside every rank, and all take the same steps."""

from functools import partial

import torch
from torch import Tensor

from runtime.executor.devices.real import open_device
from runtime.executor.process_groups import RankGroups
from runtime.executor.processes import watchdog
from runtime.executor.processes.channel import Line
from runtime.executor.proofs.attempts import Assignment, Attempts
from runtime.executor.proofs.findings import ALL_REDUCE, IN_GRAPHS, Finding
from runtime.executor.proofs.measuring import Results, compared, effort_on, repeated, seconds_each
from runtime.executor.spec import ExecutorSpec
from runtime.executor.symmetric_memory import Unsuitable
from runtime.model.graphs import Replay, cuda_recorder
from runtime.model.runner import computing_on

_ROWS = 1, 8, 128, 2048  # Each all-reduce has a kernel for small tensors, and others for larger ones.
_TIMED_ROWS = 8
_SUMS_TOGETHER = 8  # A buffer that is used again too soon shows only in sums that follow each other closely.


class _AllReduceProof:
    def __init__(self, spec: ExecutorSpec, groups: RankGroups, device: torch.device) -> None:
        assert groups.shards
        self._spec = spec
        self._groups = groups
        self._shards = groups.shards
        self._device = device
        self._record = cuda_recorder(device)

    def _values(self, rows: int, rank: int) -> Tensor:
        """Small integers, whose sums are exact in any dtype and order."""
        model = self._spec.model
        places = torch.arange(_SUMS_TOGETHER * rows * model.hidden_size, device=self._device)
        return ((places + places // 13 + 5 * rank) % 7 - 3).to(model.dtype).view(_SUMS_TOGETHER, rows, -1)

    def _of_size(self, finding: Finding, rows: int) -> Finding:
        own = self._values(rows, self._shards.rank)
        sums = own.clone()

        def sum_each() -> None:
            for tensor in sums.copy_(own):
                self._shards.sum(tensor)

        replay: Replay = self._record(sum_each) if finding.variant.endswith(IN_GRAPHS) else sum_each

        def run() -> Results:
            sums.zero_()  # The capture has left the right sums there.
            replay()
            return [sums.clone()]

        expected = torch.stack([self._values(rows, rank) for rank in range(self._shards.size)]).sum(0)
        finding = compared(finding, run(), [expected], tolerance=0)
        finding = repeated(finding, run, max(2, effort_on(self._device).repeats // 4))
        seconds = seconds_each([replay], self._device) / _SUMS_TOGETHER
        return finding._replace(seconds=seconds) if rows == _TIMED_ROWS else finding

    def prove(self, way: str, finding: Finding) -> Finding:
        """Every rank goes through every size whatever it finds, or its peers would wait for it."""
        try:
            self._shards.use_all_reduce(way)
        except Unsuitable as cause:
            return finding._replace(failure=str(cause))
        most_rows = max(_TIMED_ROWS, self._spec.limits.max_num_batched_tokens)
        for rows in _ROWS:
            finding = self._of_size(finding, min(rows, most_rows))
        failures = self._groups.exchange(finding.variant, finding.failure)
        return finding._replace(failure=max(failures))


def serve(line: Line, assignment: Assignment) -> None:
    spec, placement, known = assignment
    attempts = Attempts(line, known)
    device = open_device(spec, placement)
    with computing_on(device.torch_device):
        with watchdog.within(watchdog.START_SECONDS):
            groups = RankGroups(spec, placement, device)
            assert groups.shards
            groups.shards.sum(torch.zeros(1, device=device.torch_device)).item()  # NCCL connects on first use.
        proof = _AllReduceProof(spec, groups, device.torch_device)
        ways = groups.shards.all_reduces()
        in_graphs = [attempts.passes(ALL_REDUCE, way + IN_GRAPHS, partial(proof.prove, way)) for way in ways]
        if not any(in_graphs):
            for way in ways:
                attempts.passes(ALL_REDUCE, way, partial(proof.prove, way))
    attempts.finish()
