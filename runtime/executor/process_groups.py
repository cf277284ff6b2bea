"""Moves tensors between ranks. The groups are private objects, so torch.distributed's default group is left alone."""

import ipaddress
import os
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.executor.processes import torchrun
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.executor.symmetric_memory import SymmetricAllReduce

if TYPE_CHECKING:
    from runtime.executor.devices.interface import Device

# The supervisor notices dead ranks. A rank may wait this long for a slow peer's weights to load.
_PATIENCE = timedelta(hours=2)
_MOST_SENDS = 4  # This many sends may be under way at once.
_SYMMETRIC = "symmetric memory"


class ProcessGroup:
    """Uses NCCL between GPUs, and otherwise gloo. NCCL refuses ranks that share a GPU, so those go through the host."""

    def __init__(
        self, store: dist.Store, name: str, rank: int, size: int, use_nccl: bool, address: str, is_link: bool
    ) -> None:
        self.rank = rank
        self.size = size
        self.can_be_captured = self._use_nccl = use_nccl  # A graph cannot capture gloo's collectives.
        self._store = store = dist.PrefixStore(name, store)
        backends: Any = dist
        if use_nccl:
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            if is_link:  # A receive that is posted early holds its processors until the send comes.
                options.config.max_ctas = 2
            self._backend = backends.ProcessGroupNCCL(store, rank, size, options)
        else:
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=address)]
            options._timeout = _PATIENCE
            self._backend = backends.ProcessGroupGloo(store, rank, size, options)
        self._sending: deque[tuple[Any, Tensor]] = deque()  # each send under way, with the tensor that it reads
        self._symmetric: SymmetricAllReduce | None = None
        self._in_order = False

    def all_reduces(self) -> list[str]:
        """Names the ways in which this group could sum, the most tuned first. Every rank gets the same list."""
        return [_SYMMETRIC, "NCCL"] if self._use_nccl else ["gloo"]

    def use_all_reduce(self, name: str) -> None:
        """Has `sum` use this way for the tensors that it takes. All ranks call this, before they capture a graph."""
        if name not in self.all_reduces():
            raise ValueError(f"the all-reduce must be one of {self.all_reduces()}, not {name!r}")
        self._symmetric = SymmetricAllReduce(self._store, self.rank, self.size) if name == _SYMMETRIC else None

    def sum_in_order(self) -> None:
        """Makes an element's sum independent of the tensor's size, and of the element's place in it.

        A ring starts each part of a tensor at another rank. Two numbers have the same sum in either order.
        """
        self._in_order = self.size > 2

    def _staged(self, tensor: Tensor) -> Tensor:
        """The tensor itself if the back end can reach it, and otherwise pinned host memory of its shape."""
        if self._use_nccl or not tensor.is_cuda:
            return tensor
        return torch.empty_like(tensor, device="cpu", pin_memory=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums the ranks' tensors in place."""
        if self._in_order and tensor.is_floating_point():
            return self._ordered_sum(tensor)
        if self._symmetric and self._symmetric.takes(tensor):
            return self._symmetric.sum(tensor)
        return self._plain_sum(tensor)

    def _ordered_sum(self, tensor: Tensor) -> Tensor:
        first, *others = self.gather(tensor)
        total = first.float()
        for part in others:
            total += part
        return tensor.copy_(total)

    def _plain_sum(self, tensor: Tensor) -> Tensor:
        staged = self._staged(tensor).copy_(tensor)
        self._backend.allreduce([staged]).wait()
        return tensor.copy_(staged)

    def from_first(self, tensor: Tensor) -> Tensor:
        """Broadcasts rank 0's values."""
        return self._plain_sum(tensor.clone() if self.rank == 0 else torch.zeros_like(tensor))

    def gather(self, tensor: Tensor) -> list[Tensor]:
        staged = self._staged(tensor).copy_(tensor)
        parts = [torch.empty_like(staged) for _ in range(self.size)]
        self._backend.allgather([parts], [staged]).wait()
        return [part.to(tensor.device) for part in parts]

    def send(self, tensor: Tensor) -> None:
        """Sends from rank 0 to rank 1 of a pair. It returns at once, and the transfer runs beside the next batch."""
        copy = self._staged(torch.empty_like(tensor)).copy_(tensor)
        if len(self._sending) == _MOST_SENDS:
            self._sending.popleft()[0].wait()
        self._sending.append((self._backend.send([copy], 1, 0), copy))

    def post_receive(self, into: Tensor) -> Callable[[], Tensor]:
        """Starts a receive on this thread's stream. The function that it returns makes its caller's stream wait."""
        staged = self._staged(into)
        work = self._backend.recv([staged], 0, 0)

        def take() -> Tensor:
            work.wait()
            if into.is_cuda:
                into.record_stream(torch.cuda.current_stream())
            return into.copy_(staged, non_blocking=True)

        return take

    def connect(self, device: torch.device) -> None:
        """Sends a first message. NCCL sets a pair up on first use and blocks meanwhile, which must not delay a tick."""
        token = torch.zeros(1, device=device)
        if self.rank == 0:
            self.send(token)
        else:
            self.post_receive(token)()


def are_on_their_own_gpus(identities: Sequence[str]) -> bool:
    """Whether ranks with these `Device.identity`s can use NCCL."""
    distinct_gpus = {each for each in identities if each.startswith("gpu")}
    return len(distinct_gpus) == len(identities)


class RankGroups:
    """One rank's process groups: the shards of its stage, and a link to the same shard of the stage on either side."""

    shards: ProcessGroup | None = None
    previous: ProcessGroup | None = None
    next: ProcessGroup | None = None
    sharers = 1  # the executor's ranks on this rank's device
    transport = ""  # for the start-up log

    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, device: "Device") -> None:
        self._rank = placement.rank
        self._ranks = spec.ranks
        if spec.ranks == 1:
            return
        if placement.store_name:
            store = torchrun.open_store(placement.store_name)
            address = torchrun.own_address()
        else:
            store = dist.FileStore(f"/proc/self/fd/{placement.store_fd}", -1)
            address = "127.0.0.1"
        if ipaddress.ip_address(address).is_loopback:  # NCCL takes no address, and by itself avoids loopback.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store.set_timeout(_PATIENCE)
        self._store = dist.PrefixStore(placement.store_prefix, store)
        devices = self.exchange("device", device.identity)
        self.sharers = devices.count(device.identity)
        use_nccl = are_on_their_own_gpus(devices)
        self.transport = " over NCCL" if use_nccl else " over gloo"

        def group(name: str, rank: int, size: int, is_link: bool = True) -> ProcessGroup:
            return device.new_process_group(self._store, name, rank, size, use_nccl, address, is_link)

        stage, shard = divmod(placement.rank, spec.shards)
        self.shards = group(f"stage {stage}", shard, spec.shards, is_link=False) if spec.shards > 1 else None
        if self.shards and spec.batch_invariant:
            self.shards.sum_in_order()
        self.previous = group(f"link {stage} {shard}", 1, 2) if stage else None
        self.next = group(f"link {stage + 1} {shard}", 0, 2) if stage + 1 < spec.stages else None
        for link in filter(None, (self.previous, self.next)):
            link.connect(device.torch_device)

    def exchange(self, name: str, value: object) -> list[str]:
        """Returns every rank's `value`. It goes through the store, so it is only for start-up."""
        if self._ranks == 1:
            return [str(value)]
        self._store.set(f"{name} {self._rank}", str(value))
        return [self._store.get(f"{name} {rank}").decode() for rank in range(self._ranks)]
