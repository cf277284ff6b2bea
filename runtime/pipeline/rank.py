"""One shard of one stage. It runs the driver's commands in order, and passes hidden states to the next stage."""

import os
import socket
import threading
import time
from array import array
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from runtime.engine.costs import CostCurve, fastest
from runtime.engine.memory import choose_devices, kv_blocks
from runtime.engine.options import EngineOptions
from runtime.kernels import kernels_for
from runtime.model.checkpoint import EMBEDDING
from runtime.model.chunk import Chunk, chunk_from_message
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.lora import open_weights
from runtime.model.runner import Runner, computing_on
from runtime.model.sharding import ShardedStage, shard_config
from runtime.model.staging import upload
from runtime.model.weights import WHOLE, Part, SafetensorsWeights, Weights
from runtime.paged_kv.cache import allocate_cache
from runtime.pipeline.adapter import WEIGHTS_FILE, Adapter
from runtime.pipeline.links import Group
from runtime.pipeline.rendezvous import open_store
from runtime.workers.channel import Channel, PeerGone


class Rank:
    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self._options = options = EngineOptions(**settings["options"])
        self._config = config = ModelConfig(**settings["config"])
        self.device, self._settings = device, settings
        self._stages, shards = options.pipeline_parallel_size, options.tensor_parallel_size
        self._stage, self.shard = divmod(settings["rank"], shards)
        self._layers = range(*settings["layers"][self._stage])
        self._drafts = options.adapter is not None and self._stage == 0
        # A first stage that drafts also holds a head. An embedding of its own then stays in host memory (section 6).
        self._embedding_on_host = self._drafts and not config.tied_head and shards == 1 and device.type != "cpu"
        store = open_store(settings["store"])
        sharers, use_nccl = self._meet(store)

        def group(name: str, rank: int, size: int) -> Group:
            return Group(store, name, rank, size, use_nccl, settings["address"])

        self._shards = group(f"stage {self._stage}", self.shard, shards) if shards > 1 else None
        self._previous = group(f"link {self._stage} {self.shard}", 1, 2) if self._stage else None
        self._next = group(f"link {self._stage + 1} {self.shard}", 0, 2) if self._stage + 1 < self._stages else None
        for link in filter(None, (self._previous, self._next)):
            link.connect(device)

        # Every rank uses the same block tables, so all take the least that any has room for.
        own = shard_config(config, shards)
        self.blocks = min(map(int, self._exchange(store, "blocks", self._blocks_that_fit(own, sharers))))
        self._runner, self._adapter = self._load(own)
        # gloo cannot be captured in a graph, so shards that use it run eagerly.
        self.eager = options.enforce_eager or (self._shards is not None and not use_nccl)
        for runner in [self._runner, self._adapter.runner] if self._adapter else [self._runner]:
            runner.prepare(options.max_num_seqs, (1,), self.eager)
        self.transport = "NCCL" if use_nccl else "gloo"

    def _blocks_that_fit(self, own: ModelConfig, sharers: int) -> int:
        layers = len(self._layers) + self._drafts
        has_embedding, has_head = self._stage == 0 and not self._embedding_on_host, self._next is None or self._drafts
        tables = min(has_embedding + has_head, 1 if own.tied_head else 2)
        kinds = [own.kinds[layer] for layer in (*self._layers, *[self._settings["adapter_like_layer"]] * self._drafts)]
        size = sum(map(own.bytes_of, kinds)) + tables * own.head_bytes
        weights = {f"stage {self._stage} of {own.name}": size}
        block_bytes = own.kv_layout(self._options.block_size, layers).block_bytes
        return kv_blocks(self._options, self._config, self.device, weights, block_bytes, [size] * (sharers - 1))

    def _exchange(self, store: dist.Store, name: str, value: object) -> list[str]:
        store.set(f"{name} {self._settings['rank']}", str(value))
        return [store.get(f"{name} {rank}").decode() for rank in range(self._options.ranks)]

    def _meet(self, store: dist.Store) -> tuple[int, bool]:
        """How many ranks share this device, and whether each has a GPU of its own."""
        place = (
            f"gpu {torch.cuda.get_device_properties(self.device).uuid}"
            if self.device.type == "cuda"
            else f"cpu {socket.gethostname()}"
        )
        places = self._exchange(store, "place", place)
        return places.count(place), all(each.startswith("gpu") for each in places) and len(set(places)) == len(places)

    def _load(self, own: ModelConfig) -> tuple[Runner, Adapter | None]:
        options, config, device, shards = self._options, self._config, self.device, self._shards
        weights = open_weights(config, options.load_format, device)
        if self._embedding_on_host:
            weights = _EmbeddingOnHost(weights)
        parts = config, weights, kernels_for(device), self._layers, self._drafts
        stage = ShardedStage(*parts, shards) if shards else Stage(*parts)
        layout = own.kv_layout(options.block_size, len(self._layers))
        runner = Runner(stage, allocate_cache(layout, self.blocks, device))
        if not self._drafts:
            return runner, None
        stored = SafetensorsWeights(config, device, Path(str(options.adapter)).expanduser() / WEIGHTS_FILE)
        return runner, Adapter(runner, stored, self._settings["adapter_like_layer"], self._settings["predict_length"])

    def _compute(self, chunks: list[Chunk], hidden: torch.Tensor | None, pass_on: bool = True) -> Any:
        hidden = self._runner.forward(chunks, hidden=hidden)
        if self._next is None:
            return self._runner.sample(hidden, chunks).send().read()[0]
        drafts = self._adapter.draft(chunks, hidden) if self._adapter else None
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # so that the reply's time is the work's
        # Last, because NCCL's send holds the GPU until the next tick, and a kernel's first launch would wait for it.
        if pass_on:
            self._next.send(hidden)
        return drafts

    def tick(self, chunks: list[Chunk], incoming_rows: int, kept_rows: list[int] | None) -> Any:
        """The last stage returns draws, and a first stage with an adapter, drafts."""
        hidden = None
        if self._previous:
            hidden = self._previous.receive(self._runner.cache.new_empty(incoming_rows, self._config.hidden_size))
            if chunks and kept_rows is not None:
                hidden = hidden[upload(array("i", kept_rows), self.device)]
        return self._compute(chunks, hidden) if chunks else None

    def measure(self, sizes: list[int]) -> CostCurve:
        """A tick's seconds by rows. The sizes are given, because the shards of a stage must run in step."""

        varied = torch.randn(max(sizes), self._config.hidden_size, generator=torch.Generator().manual_seed(0))
        varied = varied.to(self.device)  # so that the rows choose different experts

        def run(rows: int) -> None:
            hidden = varied[:rows].to(self._config.dtype, copy=True)
            self._compute(self._runner.scratch_chunks(rows, 1), hidden, pass_on=False)

        return CostCurve((rows, fastest(partial(run, rows), self.device, 2, float("inf"))) for rows in sizes)


class _EmbeddingOnHost:
    def __init__(self, weights: Weights) -> None:
        self._weights, self.device = weights, weights.device

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> torch.Tensor:
        tensor = self._weights.read(name, shape, part)
        return tensor.cpu() if name.startswith(EMBEDDING) else tensor


def _stay_in_touch(channel: Channel, seconds: float) -> None:
    with suppress(PeerGone):
        while True:
            time.sleep(seconds)
            channel.send("alive")


def serve(channel: Channel, settings: dict[str, Any]) -> None:
    options = settings["options"]
    ranks = options["pipeline_parallel_size"] * options["tensor_parallel_size"]
    index = settings["rank"]
    if settings["torchrun"] and "," not in options["device"]:  # a bare `cuda` counts within each machine
        index = int(os.environ.get("LOCAL_RANK", 0))
    device = choose_devices(options["device"], ranks)[index]
    with computing_on(device):
        rank = Rank(settings, device)
        curve = rank.measure(settings["measure"]).points if settings["measure"] else None
        how = f"{device} with {kernels_for(device).name} kernels over {rank.transport}"
        if rank.eager and device.type == "cuda":
            how += ", without graphs"
        channel.send("ready", rank.blocks, curve, how)
        threading.Thread(target=_stay_in_touch, args=(channel, settings["timeout"] / 4), daemon=True).start()
        while (message := channel.receive())[0] == "tick":
            _, chunks, incoming_rows, kept_rows = message
            started = time.monotonic()
            result = rank.tick([chunk_from_message(chunk) for chunk in chunks], incoming_rows, kept_rows)
            if rank.shard == 0:
                channel.send("done", result, time.monotonic() - started)
