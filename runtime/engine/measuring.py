"""Times an executor at start-up, before it holds any KV."""

import time
from collections.abc import Callable
from functools import partial

from runtime.costs import CostCurve
from runtime.executor.commands import Command, CopyKV, Event, Executor, ProfileRun, Ran, Run
from runtime.executor.processes.supervisor import raise_if_lost
from runtime.paged_kv.extents import Extents

_TIMED_ROWS = 1, 2, 4, 5, 6, 8, 16, 32, 64, 128, 256, 512  # Past 5 or 6, CPU kernels need a second tile.
_QUICK_PASS_SECONDS = 0.5
_TIMED_COPY_BYTES = 2**24
_TIMED_REQUESTS = 16
_TIMED_CONTEXT = 1024
_REPEATS = 3
_ENOUGH_SECONDS = 0.3


def _fastest(timed: Callable[[], float]) -> float:
    """The least seconds of a few runs, or of fewer if they are slow."""
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        times.append(timed())
    return min(times)


def _on_every_stage(executor: Executor, command: Command) -> list[Event]:
    executor.submit(command)
    answers: list[Event] = []
    while len(answers) < executor.stages:
        answers += executor.collect()
        raise_if_lost(answers)
    return answers


def _run_profile(executor: Executor, profile_run: ProfileRun) -> float:
    return max(each.seconds for each in _on_every_stage(executor, profile_run) if isinstance(each, Ran))


def measure_rows(executor: Executor, most_rows: int, draft: bool = False) -> CostCurve:
    """The slowest stage's seconds by rows. Timing stops where the time grows in line with the rows.

    A busy moment must not bend the curve. So each size is timed in several passes, and no size counts as slower than a
    larger one.
    """
    seconds: dict[int, float] = {}
    for rows in _TIMED_ROWS:
        seconds[rows] = _run_profile(executor, ProfileRun(0, rows, draft))
        has_become_linear = rows >= 16 and seconds[rows] > 1.6 * seconds[rows // 2]
        if rows >= most_rows or has_become_linear:
            break
    further_passes = 2 if sum(seconds.values()) < _QUICK_PASS_SECONDS else 1
    for _ in range(further_passes):
        for rows, best in seconds.items():
            seconds[rows] = min(best, _run_profile(executor, ProfileRun(0, rows, draft)))
    return CostCurve((rows, min(seconds[more] for more in seconds if more >= rows)) for rows in seconds)


def measure_keys(executor: Executor, positions: int) -> float:
    """What each position of a request's context adds to a forward, in seconds. At most `positions` fit."""
    context = min(_TIMED_CONTEXT, positions - 1)
    short = _fastest(partial(_run_profile, executor, ProfileRun(0, _TIMED_REQUESTS, context=1)))
    long = _fastest(partial(_run_profile, executor, ProfileRun(0, _TIMED_REQUESTS, context=context)))
    return max(0.0, long - short) / (_TIMED_REQUESTS * max(context - 1, 1))


def measure_copies(executor: Executor, host: Extents, token_bytes: int, beside: bool) -> CostCurve:
    """A restore's seconds by tokens. It runs `beside` compute, as in a pool, or else in turn, as a swap does."""
    block_size = host.groups.block_size
    blocks_in_both = min(host.groups.num_blocks(executor.loaded.kv_tokens), host.num_blocks)

    def restore(blocks: int) -> float:
        move = CopyKV(0, False, [(block, block, 0, block_size) for block in range(blocks)])
        started = time.monotonic()
        _on_every_stage(executor, move if beside else Run(0, swaps=[move]))
        return time.monotonic() - started

    most = max(1, min(blocks_in_both, _TIMED_COPY_BYTES // (block_size * token_bytes)))
    return CostCurve((blocks * block_size, _fastest(partial(restore, blocks))) for blocks in (0, most))
