"""Opens a rank on the device that its post names. This is where an emulated card takes a real one's place."""

from runtime.executor.devices import device_named, emulated_card
from runtime.executor.processes.torchrun import world
from runtime.executor.rank import Rank
from runtime.executor.spec import ExecutorSpec, Post


def open_rank(spec: ExecutorSpec, post: Post) -> Rank:
    if card := emulated_card(post.device):
        from runtime.executor.emulated.rank import EmulatedRank

        return EmulatedRank(spec, post, card)
    here = world() if post.store_name else None  # a bare `cuda` counts within each machine
    return Rank(spec, post, device_named(post.device, here.local_rank if here else 0))
