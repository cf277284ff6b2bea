"""A rank in a process of its own. Three threads keep its device from ever waiting for a message.

The main one launches runs and does nothing else. One waits for their results and reports them. One takes commands,
posts their receives, and hands moves to the copy queue.
"""

import os
import queue
import time

import torch

from runtime.executor.commands import Move, Rehearse, Run, Settle
from runtime.executor.copier import Copier
from runtime.executor.opening import open_rank
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.control import Stop
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.processes.main import in_background
from runtime.executor.rank import Arrivals, Pending, Rank
from runtime.executor.spec import RankSpec
from runtime.model.runner import computing_on

Queue = queue.SimpleQueue[tuple[Run | Rehearse, Arrivals | None]]


def _take_commands(line: Line, rank: Rank, runs: Queue, copier: Copier | None) -> None:
    unsettled = Run(0)
    while True:
        for command in line.receive():
            match command:
                case Run(open_rows=[_, *_]):
                    unsettled = command
                case Settle():
                    run = unsettled._replace(chunks=[*unsettled.chunks, *command.chunks(unsettled.open_rows)])
                    runs.put((run, rank.expect(run)))
                case Run():
                    runs.put((command, rank.expect(command)))
                case Rehearse():
                    runs.put((command, None))
                case Move() if copier:
                    copier.submit(command)
                case Stop():
                    os._exit(0)
        if copier:
            for moved in copier.finished(None, also=[line]):
                line.send(moved)
        else:
            readable([line])


def serve(line: Line, order: RankSpec) -> None:
    spec, post = order
    rank = open_rank(spec, post)
    device, runs = rank.device, Queue()
    launched: queue.SimpleQueue[Pending] = queue.SimpleQueue()

    def take_commands() -> None:
        with computing_on(device):
            if device.type == "cuda":
                # On an idle stream, moves and receives do not wait for a batch. The planner orders moves itself.
                torch.cuda.set_stream(torch.cuda.Stream())
            _take_commands(line, rank, runs, rank.holdings.copier if post.host_fd is not None else None)

    def report() -> None:
        with computing_on(device):
            while True:
                line.send(launched.get()())

    line.send(rank.describe())
    in_background(take_commands)
    in_background(report)
    while True:
        command, arrivals = runs.get()
        if isinstance(line, Mailbox):
            line.publish(command.ticket, time.monotonic_ns())
        launched.put(rank.launch(command, arrivals))
