"""A draft or target worker's process. One thread runs the model and does nothing else; the other takes
commands, hands copies to the native queue, and reports."""

import queue
import threading
import time
from functools import partial
from typing import Any

import torch

from runtime.engine.costs import CostCurve, fastest, measure_rows
from runtime.engine.drafters import run_draft
from runtime.engine.memory import kv_blocks
from runtime.engine.options import EngineOptions
from runtime.engine.startup import load_runner
from runtime.model.chunk import Draws, chunk_from_message
from runtime.model.config import ModelConfig
from runtime.model.runner import Runner, computing_on
from runtime.model.staging import Download
from runtime.paged_kv.host_store import HostStore
from runtime.workers.channel import Channel, readable
from runtime.workers.copier import Copier
from runtime.workers.main import reporting_failure
from runtime.workers.rings import Doorbell, Mailbox


def _measure_restores(copier: Copier, store: HostStore, blocks: int) -> CostCurve:
    """Restores only read the store, so a worker that replaces another may time them while others run."""

    def restore(plan: list[tuple[int, int, int, int]]) -> None:
        copier.submit(0, False, plan)
        while not (readable([copier]) and copier.take_finished()):
            pass

    count = max(1, min(blocks, store.num_blocks, 2**24 // store.layout.block_bytes))
    plans = {0: [], count * store.block_size: [(block, block, 0, store.block_size) for block in range(count)]}
    return CostCurve((tokens, fastest(partial(restore, plan), torch.device("cpu"))) for tokens, plan in plans.items())


def _compute(runner: Runner, messages: list[Any], depths: list[int] | None) -> list[Draws]:
    chunks = [chunk_from_message(message) for message in messages]
    if depths is None:
        return runner.run(chunks).send().read()[0]
    unread, references = run_draft(runner, chunks, depths)
    tokens = Download(unread).wait().tolist()  # waits even if there are none: the KV is written back next
    # As in `resolve`, NO_TOKEN becomes 0: a guess like any other.
    return [Draws([max(0, tokens[reference]) for reference in each]) for each in references]


def _control(
    mailbox: Mailbox, copier: Copier, batches: queue.SimpleQueue[Any], results: queue.SimpleQueue[Any], bell: Doorbell
) -> None:
    while True:
        ready = readable([mailbox, copier, bell])
        for kind, *command in mailbox.receive():
            if kind == "run":
                batches.put(command)
            else:
                copier.submit(*command)
        bell.clear()
        while not results.empty():
            mailbox.send("computed", *results.get())
        if copier.fileno() in ready:
            for finished in copier.take_finished():
                mailbox.send("copied", *finished)


def serve(channel: Channel, settings: dict[str, Any]) -> None:
    options, config = EngineOptions(**settings["options"]), ModelConfig(**settings["config"])
    device, mailbox = torch.device(settings["device"]), Mailbox(settings["mailbox"])
    layout = config.kv_layout(options.block_size)
    store = HostStore(layout, *settings["host"])
    with computing_on(device):
        weights = {settings["label"]: config.weight_bytes}
        blocks = settings["blocks"] or kv_blocks(
            options, config, device, weights, layout.block_bytes, settings["neighbours"]
        )
        copier = Copier(store, blocks, device, options.dma_placement)
        runner = load_runner(config, options, copier.cache, settings["draw_below"])
        runner.prepare(settings["max_batch"], range(1, options.max_depth + 2), options.enforce_eager)
        channel.send("loaded", blocks, runner.stage.kernels.name, copier.placement)
        if channel.receive()[0] == "measure":  # only now, when no other worker is loading
            costs = measure_rows(runner, options.max_num_batched_tokens), _measure_restores(copier, store, blocks)
            channel.send("measured", *(curve.points for curve in costs))

        batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        bell = Doorbell()

        def control() -> None:
            with computing_on(device):
                if device.type == "cuda":
                    # The planner orders copies against compute; on an idle stream they do not wait for a batch.
                    torch.cuda.set_stream(torch.cuda.Stream())
                _control(mailbox, copier, batches, results, bell)

        threading.Thread(target=reporting_failure, args=(channel, control), daemon=True).start()
        while True:
            batch_id, chunks, depths = batches.get()
            started = time.monotonic()
            mailbox.publish(batch_id, int(started * 1e9))
            draws = _compute(runner, chunks, depths)
            results.put((batch_id, draws, started, time.monotonic() - started))
            bell.ring()
