"""Sums over gloo, with a thread for each rank. `test_cuda_double.py` has those between GPUs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from runtime.executor.process_groups import ProcessGroup


def on_ranks(size, work):
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = pool.map(lambda rank: ProcessGroup(store, "test", rank, size, False, "127.0.0.1", False), range(size))
        return list(pool.map(work, list(groups)))


def sums_of_one_row(size, dtype, in_order):
    """Returns each rank's row, and every sum of those rows that any rank finds in batches of several sizes."""
    rows = torch.randn(size, 96, generator=torch.Generator().manual_seed(0)).to(dtype)

    def work(group):
        if in_order:
            group.sum_in_order()
        return torch.cat([group.sum(rows[group.rank].repeat(count, 1)) for count in (1, 2, 7, 300)])

    return rows, torch.cat(on_ranks(size, work))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_sum_in_order_has_the_same_bits_in_any_batch(size, dtype):
    rows, sums = sums_of_one_row(size, dtype, in_order=True)
    assert torch.equal(sums, sum(rows.float()).to(dtype).expand_as(sums))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [3, 4])
def test_a_plain_sum_depends_on_the_batch(size, dtype):
    _, sums = sums_of_one_row(size, dtype, in_order=False)
    assert not torch.equal(sums, sums[0].expand_as(sums))


def test_integers_stay_exact_when_sums_are_in_order():
    def work(group):
        group.sum_in_order()
        own = torch.tensor([2**40 + 1 + group.rank])
        return group.from_first(own).item(), group.sum(own).item()

    assert on_ranks(3, work) == [(2**40 + 1, 3 * 2**40 + 6)] * 3


def test_gloo_has_only_its_own_all_reduce():
    def work(group):
        with pytest.raises(ValueError, match=r"one of \['gloo'\], not 'symmetric memory'"):
            group.use_all_reduce("symmetric memory")
        group.use_all_reduce("gloo")
        return group.all_reduces(), group.sum(torch.ones(1)).item()

    assert on_ranks(2, work) == [(["gloo"], 2)] * 2
