"""Opens a rank on the device that its placement names. This is where an emulated card takes a real one's place."""

from runtime.executor.devices import device_named, emulated_card
from runtime.executor.processes.torchrun import world
from runtime.executor.rank import Rank
from runtime.executor.spec import ExecutorSpec, RankPlacement


def open_rank(spec: ExecutorSpec, placement: RankPlacement) -> Rank:
    if card := emulated_card(placement.device):
        from runtime.executor.emulated.rank import EmulatedRank

        return EmulatedRank(spec, placement, card)
    here = world() if placement.store_name else None  # a bare `cuda` counts within each machine
    return Rank(spec, placement, device_named(placement.device, here.local_rank if here else 0))
