"""A rank in a process of its own. Three threads keep its device from ever waiting for a message.

The main one launches runs and does nothing else. One waits for their results and reports them. One takes commands,
and hands moves to the copy queue.
"""

import os
import queue
import time

import torch

from runtime.executor.commands import Move, Rehearse, Run
from runtime.executor.copier import Copier
from runtime.executor.devices import device_named
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.control import Stop
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.processes.main import in_background
from runtime.executor.processes.torchrun import world
from runtime.executor.rank import Pending, Rank
from runtime.executor.spec import RankSpec
from runtime.model.runner import computing_on


def _take_commands(line: Line, runs: queue.SimpleQueue[Run | Rehearse], copier: Copier | None) -> None:
    while True:
        for command in line.receive():
            if isinstance(command, Stop):
                os._exit(0)
            if isinstance(command, Move) and copier:
                copier.submit(command)
            else:
                runs.put(command)
        if copier:
            for moved in copier.finished(None, also=[line]):
                line.send(moved)
        else:
            readable([line])


def serve(line: Line, order: RankSpec) -> None:
    spec, post = order
    here = world() if post.store_name else None  # a bare `cuda` counts within each machine
    device = device_named(post.device, here.local_rank if here else 0)
    rank = Rank(spec, post, device)
    runs: queue.SimpleQueue[Run | Rehearse] = queue.SimpleQueue()
    launched: queue.SimpleQueue[Pending] = queue.SimpleQueue()

    def take_commands() -> None:
        with computing_on(device):
            if device.type == "cuda":
                # The planner orders moves against compute; on an idle stream they do not wait for a batch.
                torch.cuda.set_stream(torch.cuda.Stream())
            _take_commands(line, runs, rank.holdings.copier if post.host_fd is not None else None)

    def report() -> None:
        with computing_on(device):
            while True:
                line.send(launched.get()())

    line.send(rank.describe())
    in_background(take_commands)
    in_background(report)
    while True:
        command = runs.get()
        if isinstance(line, Mailbox):
            line.publish(command.ticket, time.monotonic_ns())
        launched.put(rank.launch(command))
