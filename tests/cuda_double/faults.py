"""Plants the faults that PLANTED_FAULTS names, in a process on the double and in all its children."""

import itertools
import os
import time

import double
import torch


def _wrap(owner, name, change):
    """`change` takes the real function's result."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: change(real(*arguments, **keywords)))


def wrong_norm():
    from runtime.kernels.triton import fused

    _wrap(fused, "rms_norm", lambda out: out.neg_())


def sample_wrong_once_in_ten():
    from runtime.kernels.triton import sample

    calls = itertools.count(1)
    _wrap(sample, "sample", lambda tokens: tokens if next(calls) % 10 else tokens.add_(1))


def hanging_mask():
    from runtime.kernels.triton import masks

    _wrap(masks, "mask", lambda _: time.sleep(3600))


def wrong_attention():
    from runtime.kernels.triton import attention

    for name in ("paged_attention", "invariant_attention"):
        _wrap(attention, name, lambda attend: lambda *arguments: attend(*arguments).neg_())


def crashing_early_launch():
    """The card is a Hopper, so kernels launch early; and the interpreter has none of that PTX."""
    _wrap(torch.cuda, "get_device_properties", lambda card: setattr(card, "major", 9) or card)


def stale_graphs():
    double.Graph.replay = lambda graph: None


def stale_rounds():
    from runtime.model.drafters.rounds import Rounds

    def run(rounds, count, depth, real=Rounds._run):
        if double._thread.recording is None:  # A capture records nothing.
            real(rounds, count, depth)

    Rounds._run = run


def refused_ipc():
    from runtime.paged_kv import _dma

    _dma.DeviceMemory.open = lambda *_: os._exit(3)


def one_shot_hangs_on_one_rank():
    _wrap(torch.ops.symm_mem, "one_shot_all_reduce_copy_out", lambda _: time.sleep(3600 * torch.cuda.current_device()))


def plant():
    for name in os.environ.get("PLANTED_FAULTS", "").split():
        globals()[name]()
