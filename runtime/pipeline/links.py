"""Tensors between ranks. Groups are private objects, so nothing here touches torch.distributed's globals."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Deaths are noticed by the driver, not here. A rank may wait this long for a slow peer's weights to load.
_PATIENCE = timedelta(hours=2)


class Group:
    """NCCL between GPUs. gloo on CPUs, and through host memory for ranks that share a GPU, which NCCL refuses."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, use_nccl: bool, address: str) -> None:
        self.rank, self.size, self.use_nccl = rank, size, use_nccl
        store = dist.PrefixStore(name, store)
        backends: Any = dist
        if use_nccl:
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _PATIENCE
            self._backend = backends.ProcessGroupNCCL(store, rank, size, options)
        else:
            options = backends.ProcessGroupGloo._Options()
            options._devices, options._timeout = [backends.ProcessGroupGloo.create_device(hostname=address)], _PATIENCE
            self._backend = backends.ProcessGroupGloo(store, rank, size, options)
        self._sending: tuple[Any, Tensor] | None = None

    def _staged(self, tensor: Tensor) -> Tensor:
        """Where the back end can reach a tensor of this shape."""
        return (
            tensor if self.use_nccl or not tensor.is_cuda else torch.empty_like(tensor, device="cpu", pin_memory=True)
        )

    def sum(self, tensor: Tensor) -> Tensor:
        staged = self._staged(tensor).copy_(tensor)
        self._backend.allreduce([staged]).wait()
        return tensor.copy_(staged)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        staged = self._staged(tensor).copy_(tensor)
        parts = [torch.empty_like(staged) for _ in range(self.size)]
        self._backend.allgather([parts], [staged]).wait()
        return [part.to(tensor.device) for part in parts]

    def send(self, tensor: Tensor) -> None:
        """From rank 0 to rank 1 of a pair. It returns at once: the other end receives on the next tick."""
        copy = self._staged(torch.empty_like(tensor)).copy_(tensor)
        if self._sending:
            self._sending[0].wait()
        self._sending = self._backend.send([copy], 1, 0), copy

    def receive(self, into: Tensor) -> Tensor:
        staged = self._staged(into)
        self._backend.recv([staged], 0, 0).wait()
        return into.copy_(staged, non_blocking=True)

    def connect(self, device: torch.device) -> None:
        """NCCL sets a pair up on first use, and blocks until both ends do: that cannot wait for a tick."""
        token = torch.zeros(1, device=device)
        if self.rank == 0:
            self.send(token)
        else:
            self.receive(token)
