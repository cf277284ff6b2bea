"""Tensors between ranks. Groups are private objects, so nothing here touches torch.distributed's globals."""

import ipaddress
import os
import socket
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime.executor.processes import torchrun
from runtime.executor.spec import ExecutorSpec, RankPlacement

# Deaths are noticed by the supervisor, not here. A rank may wait this long for a slow peer's weights to load.
_PATIENCE = timedelta(hours=2)
_MOST_SENDS = 4  # under way


class Group:
    """NCCL between GPUs. gloo on CPUs, and through host memory for ranks that share a GPU, which NCCL refuses."""

    def __init__(
        self, store: dist.Store, name: str, rank: int, size: int, use_nccl: bool, address: str, is_link: bool
    ) -> None:
        self.rank, self.size, self.use_nccl = rank, size, use_nccl
        store = dist.PrefixStore(name, store)
        backends: Any = dist
        if use_nccl:
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            if is_link:  # a receive that is posted early holds its processors until the send comes
                options.config.max_ctas = 2
            self._backend = backends.ProcessGroupNCCL(store, rank, size, options)
        else:
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=address)]
            options._timeout = _PATIENCE
            self._backend = backends.ProcessGroupGloo(store, rank, size, options)
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def _staged(self, tensor: Tensor) -> Tensor:
        """Where the back end can reach a tensor of this shape."""
        return (
            tensor if self.use_nccl or not tensor.is_cuda else torch.empty_like(tensor, device="cpu", pin_memory=True)
        )

    def sum(self, tensor: Tensor) -> Tensor:
        staged = self._staged(tensor).copy_(tensor)
        self._backend.allreduce([staged]).wait()
        return tensor.copy_(staged)

    def from_first(self, tensor: Tensor) -> Tensor:
        """Rank 0's values."""
        return self.sum(tensor.clone() if self.rank == 0 else torch.zeros_like(tensor))

    def gather(self, tensor: Tensor) -> list[Tensor]:
        staged = self._staged(tensor).copy_(tensor)
        parts = [torch.empty_like(staged) for _ in range(self.size)]
        self._backend.allgather([parts], [staged]).wait()
        return [part.to(tensor.device) for part in parts]

    def send(self, tensor: Tensor) -> None:
        """From rank 0 to rank 1 of a pair. It returns at once, and the transfer runs beside the next batch."""
        copy = self._staged(torch.empty_like(tensor)).copy_(tensor)
        if len(self._sending) == _MOST_SENDS:
            self._sending.popleft()[0].wait()
        self._sending.append((self._backend.send([copy], 1, 0), copy))

    def post_receive(self, into: Tensor) -> Callable[[], Tensor]:
        """Call it on an idle stream, so that the transfer runs beside compute. The result waits on its caller's."""
        staged = self._staged(into)
        work = self._backend.recv([staged], 0, 0)

        def take() -> Tensor:
            work.wait()
            if into.is_cuda:
                into.record_stream(torch.cuda.current_stream())
            return into.copy_(staged, non_blocking=True)

        return take

    def connect(self, device: torch.device) -> None:
        """NCCL sets a pair up on first use, and blocks until both ends do: that cannot wait for a tick."""
        token = torch.zeros(1, device=device)
        if self.rank == 0:
            self.send(token)
        else:
            self.post_receive(token)()


class Links:
    """One rank's groups: the shards of its stage, and the same shard of the stages on either side."""

    def __init__(
        self, spec: ExecutorSpec, placement: RankPlacement, device: torch.device, kind: Callable[..., Group] = Group
    ) -> None:
        self._rank, self._ranks = placement.rank, spec.ranks
        self.shards: Group | None = None
        self.previous: Group | None = None
        self.next: Group | None = None
        self.sharers, self.use_nccl = 1, False  # the executor's ranks on this device; whether each has its own GPU
        if spec.ranks == 1:
            return
        if placement.store_name:
            self._store = torchrun.open_store(placement.store_name)
            address = torchrun.own_address()
        else:
            self._store = dist.FileStore(f"/proc/self/fd/{placement.store_fd}", -1)
            address = "127.0.0.1"
        if ipaddress.ip_address(address).is_loopback:  # NCCL takes no address, and by itself avoids loopback.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._store.set_timeout(_PATIENCE)
        self._meet(device)

        def group(name: str, rank: int, size: int, is_link: bool = True) -> Group:
            return kind(self._store, name, rank, size, self.use_nccl, address, is_link)

        stage, shard = divmod(placement.rank, spec.shards)
        self.shards = group(f"stage {stage}", shard, spec.shards, is_link=False) if spec.shards > 1 else None
        self.previous = group(f"link {stage} {shard}", 1, 2) if stage else None
        self.next = group(f"link {stage + 1} {shard}", 0, 2) if stage + 1 < spec.stages else None
        for link in filter(None, (self.previous, self.next)):
            link.connect(device)

    def exchange(self, name: str, value: object) -> list[str]:
        """Every rank's value, at start-up."""
        if self._ranks == 1:
            return [str(value)]
        self._store.set(f"{name} {self._rank}", str(value))
        return [self._store.get(f"{name} {rank}").decode() for rank in range(self._ranks)]

    def _meet(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        place = f"gpu {torch.cuda.get_device_properties(device).uuid}" if on_gpu else f"cpu {socket.gethostname()}"
        places = self.exchange("place", place)
        self.sharers = places.count(place)
        are_gpus = all(each.startswith("gpu") for each in places)
        are_distinct = len(set(places)) == len(places)
        self.use_nccl = are_gpus and are_distinct
