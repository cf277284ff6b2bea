"""torch's all-reduces on symmetric memory: a buffer on each GPU, which the other GPUs read directly over NVLink.

Both kernels add in rank order, so every rank gets the same bits. torch's multimem one-shot does not promise that.
"""

import itertools
import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_DTYPES = (torch.bfloat16, torch.float32)  # torch has no kernel for float16.
_ONE_SHOT_BYTES = 256 * 1024  # torch's own choice of all-reduce changes to two-shot above this size.
_TWO_SHOT_BYTES = 4 * 1024 * 1024  # vLLM prefers symmetric memory to NCCL up to this size on every card it lists.
_TWO_SHOT_RANKS = (2, 4, 8)  # torch compiles the two-shot that has an output for no other number of ranks.
_group_numbers = itertools.count()  # torch never lets a process register a group's name again.


class Unsuitable(RuntimeError):
    """The GPUs are not connected as symmetric memory needs. Every rank raises this alike."""


class SymmetricAllReduce:
    """Each kernel waits for its peers' as it starts and as it ends. So the sums of one stream can share one buffer.

    A kernel leaves its signals as it found them, so a graph can replay it.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        """All ranks call this together, each with its own GPU selected."""
        c10d: Any = torch._C._distributed_c10d
        device = torch.device("cuda", torch.cuda.current_device())
        _require_nvlink(store, rank, size, device.index)
        # torch finds the store by a group's name. The group needs no back end, and torch refers to it only weakly.
        self._name = f"outrider {next(_group_numbers)}"
        self._group = c10d.ProcessGroup(store, rank, size)
        c10d._register_process_group(self._name, self._group)
        capacity = _TWO_SHOT_BYTES if size in _TWO_SHOT_RANKS else _ONE_SHOT_BYTES
        self._buffer = c10d._SymmetricMemory.empty_strided_p2p((capacity,), (1,), torch.uint8, device)
        torch.cuda.synchronize()  # This rank's signals must be zeroed before a peer can set one.
        c10d._SymmetricMemory.rendezvous(self._buffer, self._name)

    def takes(self, tensor: Tensor) -> bool:
        aligned = tensor.nbytes % 4 == 0 and tensor.storage_offset() * tensor.itemsize % 16 == 0
        return tensor.dtype in _DTYPES and tensor.nbytes <= len(self._buffer) and aligned and tensor.is_contiguous()

    def sum(self, tensor: Tensor) -> Tensor:
        shared = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        if tensor.nbytes <= _ONE_SHOT_BYTES:
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, tensor, "sum", self._name, tensor)
        else:
            torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(tensor), "sum", self._name, tensor)
        return tensor


def _require_nvlink(store: dist.Store, rank: int, size: int, gpu: int) -> None:
    """Raises on every rank where torch could hang. Its kernels signal by atomics, which PCIe need not keep atomic."""
    store.set(f"place {rank}", f"{socket.gethostname()} {gpu}")
    places = [store.get(f"place {peer}").decode().rsplit(" ", 1) for peer in range(size)]
    if len({host for host, _ in places}) > 1:
        raise Unsuitable("symmetric memory needs all shards on one machine")
    c10d: Any = torch._C._distributed_c10d
    links = c10d._detect_dma_connectivity(torch.autograd.DeviceType.CUDA, "nvlink").matrix
    for one, other in itertools.combinations(sorted({int(index) for _, index in places}), 2):
        if not links[one][other]:
            raise Unsuitable(f"symmetric memory needs NVLink between GPUs {one} and {other}")
