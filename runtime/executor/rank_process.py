"""A rank in a process of its own. Its threads keep its device from waiting for a message.

The main one launches runs. One waits for their results and reports them. Where commands cannot wait for a launch,
a third takes them: it posts a later stage's receives, reads features for a head, and hands a pool's copies to the copy
queue.
"""

import os
import queue
import time
from collections.abc import Iterator
from dataclasses import replace

from runtime.executor.commands import CopyKV, Draft, ReadFeatures, Run, Settle
from runtime.executor.copier import Copier
from runtime.executor.devices.interface import Device
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.control import Stop
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.processes.main import in_background
from runtime.executor.rank import Arrival, Launchable, Pending, Rank
from runtime.executor.remote import UpdatePiece, with_own_files
from runtime.executor.spec import RankSpec
from runtime.garbage import collect_garbage_rarely, large_blocks_returned
from runtime.model.config import ModelConfig
from runtime.model.runner import computing_on

Launch = tuple[Launchable, Arrival | None]


def _launches(line: Line, rank: Rank, copier: Copier | None, model: ModelConfig) -> Iterator[Launch]:
    """Yields the commands that the main thread must carry out, and carries out the others itself."""
    unsettled = Run(0)
    while True:
        for command in line.receive():
            match command:
                case Settle():
                    run = unsettled._replace(chunks=[*unsettled.chunks, *command.chunks(unsettled.placeholders)])
                    yield run, rank.expect(run)
                case Run() if command.placeholders:
                    unsettled = command
                case Run():
                    yield command, rank.expect(command)
                case ReadFeatures():
                    line.send(rank.read_features(command))
                case UpdatePiece():
                    command.write(model)
                case CopyKV() if copier:
                    copier.submit(command)
                case Stop():
                    os._exit(0)
                case _:
                    yield command, None
        if copier:
            for copied in copier.finished(None, also=[line]):
                line.send(copied)
        else:
            readable([line])


def _on_another_thread(launches: Iterator[Launch], device: Device) -> Iterator[Launch]:
    taken: queue.SimpleQueue[Launch] = queue.SimpleQueue()

    def take() -> None:
        with computing_on(device.torch_device):
            device.use_side_stream()  # Copies and receives need not wait for a batch: a pool orders its copies itself.
            for launch in launches:
                taken.put(launch)

    in_background(take)
    while True:
        yield taken.get()


def serve(line: Line, rank_spec: RankSpec) -> None:
    spec, placement = rank_spec
    if not isinstance(line, Mailbox):  # torchrun started this process, so it has none of the driver's descriptors.
        draft, head = (config and with_own_files(config) for config in (spec.draft, spec.head))
        spec = replace(spec, model=with_own_files(spec.model), draft=draft, head=head)
    with large_blocks_returned():
        rank = Rank(spec, placement)
    launched: queue.SimpleQueue[Pending] = queue.SimpleQueue()

    def report() -> None:
        with computing_on(rank.device.torch_device):
            while True:
                line.send(launched.get()())

    collect_garbage_rarely()
    line.send(rank.describe())
    in_background(report)
    in_pool = placement.host_fd is not None
    launches = _launches(line, rank, rank.loaded_model.copier if in_pool else None, spec.model)
    if in_pool or placement.rank >= spec.shards:
        launches = _on_another_thread(launches, rank.device)
    for command, arrival in launches:
        if in_pool and isinstance(line, Mailbox) and isinstance(command, Run | Draft):
            line.publish(command.ticket, time.monotonic_ns())
        if answer := rank.launch(command, arrival):
            launched.put(answer)
