"""Links and copies that move the emulated values for real, and take the time that the real bytes would."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from runtime.executor.commands import CopiedKV, CopyKV, Span
from runtime.executor.copier import WINDOW_BYTES, Copier
from runtime.executor.emulated.clock import Clock
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.process_groups import ProcessGroup
from runtime.paged_kv.groups import tokens_in
from runtime.paged_kv.host_store import HostStore

_POLL_RESOLUTION = 0.001  # seconds


class EmulatedGroup(ProcessGroup):
    """The host waits until its peers have launched their part, but never for their cards."""

    def __init__(self, clock: Clock, kernels: CountingKernels, row_bytes: int, *arguments: Any) -> None:
        """`row_bytes` is the size of a real row of hidden states."""
        super().__init__(*arguments)
        self._clock = clock
        self._kernels = kernels
        self._row_bytes = row_bytes
        self.can_be_captured = True

    def sum(self, tensor: Tensor) -> Tensor:
        """Counts an all-reduce. A stage calls this only while its loop of layers is recorded."""
        return self._kernels.sum(tensor)

    def align(self) -> None:
        """Makes this card wait for the slowest shard's, as a forward's first all-reduce would."""
        starts = self.gather(torch.tensor([self._clock.stream.next_start], dtype=torch.float64))
        self._clock.stream.wait_until(max(start.item() for start in starts))

    def from_first(self, tensor: Tensor) -> Tensor:
        self._clock.stream.occupy(self._clock.card.link_seconds(tensor.nbytes))
        return super().from_first(tensor)

    def send(self, tensor: Tensor) -> None:
        size = len(tensor) * self._row_bytes if tensor.dim() == 2 else tensor.nbytes
        start, arrival = self._clock.link.occupy(self._clock.card.link_seconds(size), self._clock.stream.next_start)
        self._clock.transfers.append(Span("send", start, arrival - start))
        arrival_ns = torch.tensor([int(arrival * 1e9)])  # The message ends with the time at which it is to arrive.
        super().send(torch.cat([tensor.flatten().long(), arrival_ns]))

    def post_receive(self, into: Tensor) -> Callable[[], Tensor]:
        receive = super().post_receive(torch.empty(into.numel() + 1, dtype=torch.int64))

        def take() -> Tensor:
            message = receive()
            self._clock.stream.wait_until(message[-1].item() / 1e9)
            return into.copy_(message[:-1].view(into.shape))

        return take


class EmulatedCopier(Copier):
    def __init__(
        self, store: HostStore, blocks: int, placement: str | None, clock: Clock, token_bytes: int, beside_compute: bool
    ) -> None:
        super().__init__(store, blocks, torch.device("cpu"), placement)
        self._clock = clock
        self._token_bytes = token_bytes
        self._beside_compute = beside_compute
        self._spans: dict[int, tuple[float, float]] = {}  # each copy's start and end, by ticket
        self._early: list[CopiedKV] = []  # copies whose values have moved, but whose time is not up

    def submit(self, copy: CopyKV, window_bytes: int = WINDOW_BYTES) -> None:
        clock = self._clock
        size = self._token_bytes * tokens_in(copy.segments)
        way, other_way = (clock.to_host, clock.to_card) if copy.to_host else (clock.to_card, clock.to_host)
        seconds = clock.card.host_link_seconds(size, both_ways=other_way.free_at > way.next_start)
        self._spans[copy.ticket] = way.occupy(seconds, None if self._beside_compute else clock.stream.next_start)
        super().submit(copy, window_bytes)

    def finished(self, timeout: float | None, also: Iterable[Any] = ()) -> list[CopiedKV]:
        if self._early:
            until_due = max(0.0, min(each.started + each.seconds for each in self._early) - time.monotonic())
            if until_due < _POLL_RESOLUTION:
                time.sleep(until_due)
            waiting = max(0.0, until_due - _POLL_RESOLUTION)
            timeout = waiting if timeout is None else min(timeout, waiting)
        for copied in super().finished(timeout, also):
            start, end = self._spans.pop(copied.ticket)
            self._early.append(copied._replace(started=start, seconds=end - start))
        now = time.monotonic()
        due = [each for each in self._early if each.started + each.seconds <= now]
        self._early = [each for each in self._early if each not in due]
        return due
