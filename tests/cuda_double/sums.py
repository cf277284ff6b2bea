"""One rank of `test_all_reduces_between_gpus`. It runs on the double, given a folder, the ranks and its own rank."""

import sys
from functools import partial
from unittest import mock

import double
import pytest
import torch
import torch.distributed as dist

from runtime.executor.process_groups import ProcessGroup
from runtime.model.graphs import cuda_recorder
from runtime.model.runner import computing_on

FOLDER, RANKS, RANK = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
DEVICE = torch.device("cuda", RANK)
ONE_SHOT, TWO_SHOT, PLAIN = ["one-shot"], ["copy", "two-shot"], ["NCCL"]
calls = []


def count(owner, attribute, name, counts=lambda *arguments: True):
    function = getattr(owner, attribute)

    def counted(*arguments, **keywords):
        if counts(*arguments):
            calls.append(name)
        return function(*arguments, **keywords)

    setattr(owner, attribute, counted)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def check(group, tensor, expected_calls):
    """Sums the tensor eagerly, and then other values in a graph."""
    pattern = (torch.arange(tensor.numel(), device=DEVICE) % 7).view(tensor.shape).to(tensor.dtype)
    tensor.copy_(pattern + RANK)
    calls.clear()
    assert group.sum(tensor) is tensor
    assert calls == expected_calls, (tensor.shape, tensor.dtype, calls)
    assert torch.equal(tensor, pattern * RANKS + sum(range(RANKS)))
    replay = cuda_recorder(DEVICE)(partial(group.sum, tensor))
    tensor.copy_(pattern)
    replay()
    assert torch.equal(tensor, pattern * RANKS)


def check_refusals(store):
    group = ProcessGroup(store, "PCIe", RANK, RANKS, True, "127.0.0.1", False)
    with mock.patch.object(double.SymmetricMemory, "nvlinks", 0), pytest.raises(RuntimeError, match="needs NVLink"):
        group.use_all_reduce("symmetric memory")
    check(group, zeros(2, 8), PLAIN)
    group = ProcessGroup(store, "machines", RANK, RANKS, True, "127.0.0.1", False)
    with mock.patch("socket.gethostname", lambda: f"host {RANK}"), pytest.raises(RuntimeError, match="one machine"):
        group.use_all_reduce("symmetric memory")


def check_sums(store):
    group = ProcessGroup(store, "shards", RANK, RANKS, True, "127.0.0.1", False)
    assert group.all_reduces() == ["symmetric memory", "NCCL"]
    check(group, zeros(2, 8), PLAIN)
    group.use_all_reduce("symmetric memory")
    check(group, zeros(2, 3, 1, dtype=torch.float32), ONE_SHOT)
    check(group, zeros(32, 4096), ONE_SHOT)
    check(group, zeros(33, 4096), TWO_SHOT if RANKS == 2 else PLAIN)
    check(group, zeros(513, 4096), PLAIN)
    check(group, zeros(2, 8, dtype=torch.float16), PLAIN)
    check(group, zeros(3), PLAIN)
    check(group, zeros(10)[2:], PLAIN)
    check(group, zeros(2, 8).T, PLAIN)
    for refused in (zeros(8, dtype=torch.float16), zeros(3), zeros(10)[2:], zeros(2, 8).T):
        with pytest.raises(double.Objection):
            group._symmetric.sum(refused)
    group.use_all_reduce("NCCL")
    check(group, zeros(2, 8), PLAIN)
    group.use_all_reduce("symmetric memory")
    group.sum_in_order()
    check(group, zeros(2, 8), ONE_SHOT if RANKS == 2 else ["gather", "copy"])


torch.cuda.device_count = lambda: RANKS
count(torch.ops.symm_mem, "one_shot_all_reduce_copy_out", "one-shot")
count(torch.ops.symm_mem, "two_shot_all_reduce_out", "two-shot")
count(double.Nccl, "allreduce", "NCCL")
count(double.Nccl, "allgather", "gather")
count(double, "_copy", "copy", lambda to, source, *_: to is not source)  # torch skips a tensor's copy to itself.
with computing_on(DEVICE):
    file_store = dist.FileStore(f"{FOLDER}/store", -1)
    check_refusals(file_store)
    check_sums(file_store)
print("passed")
