"""The devices that really compute, a CPU and a CUDA GPU, and the choice of a rank's device by its name."""

import gc
import socket
from dataclasses import replace

import torch

from runtime.executor.devices import device_named, emulated_card
from runtime.executor.devices.interface import Device
from runtime.executor.process_groups import RankGroups
from runtime.executor.processes.torchrun import world
from runtime.executor.proofs.findings import ALL_REDUCE, COPY_PLACEMENTS, GRAPHS, IN_GRAPHS, KV_COPIES, WHOLE_ROUNDS
from runtime.executor.proofs.prover import Prover, proofs_are_on
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels import kernels_for
from runtime.kernels.cores import thread_limit
from runtime.model.graphs import Recorder, cuda_recorder
from runtime.model.runner import Runner, StageForward


class CpuDevice(Device):
    asynchronous = False
    identity = f"cpu {socket.gethostname()}"

    def describe(self, transport: str) -> str:
        return f"cpu with {self.kernels.name} kernels on up to {thread_limit()} thread(s){transport}"


class CudaDevice(Device):
    asynchronous = True
    _has_graphs = True

    @property
    def identity(self) -> str:  # type: ignore[override]
        return f"gpu {torch.cuda.get_device_properties(self.torch_device).uuid}"

    def describe(self, transport: str) -> str:
        return f"{self.torch_device} with {self.kernels.name} kernels{transport}"

    def prove(self, placement: RankPlacement, groups: RankGroups) -> None:
        """Turns off every kernel and feature that has not passed its proof."""
        if not proofs_are_on():
            return
        choices = Prover(self.spec, placement, self.torch_device, self.identity, groups.exchange).choices()
        self.kernels = kernels_for(self.torch_device, numerics=self.spec.numerics, choices=choices)
        self._has_graphs = GRAPHS in choices
        self.has_whole_rounds = WHOLE_ROUNDS in choices
        self.spec = replace(self.spec, dma_placement=COPY_PLACEMENTS.get(choices.get(KV_COPIES, ""), "thread"))
        if groups.shards:
            all_reduce = choices.get(ALL_REDUCE, groups.shards.all_reduces()[-1])
            groups.shards.can_be_captured = all_reduce.endswith(IN_GRAPHS)
            groups.shards.use_all_reduce(all_reduce.removesuffix(IN_GRAPHS))

    def recorder(self) -> Recorder | None:
        return cuda_recorder(self.torch_device) if self._has_graphs and self.kernels.can_be_captured else None

    def warm_up(self, runner: Runner, forward: StageForward | None = None) -> None:
        runner.warm_up(self.spec.limits.max_num_batched_tokens, forward)

    def use_side_stream(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())

    def release_memory(self) -> None:
        torch.cuda.synchronize()
        gc.collect()  # A runner and its graphs refer to each other.
        torch.cuda.empty_cache()


def open_device(spec: ExecutorSpec, placement: RankPlacement) -> Device:
    if card := emulated_card(placement.device):
        from runtime.executor.emulated.device import EmulatedDevice  # A real device loads none of the emulation.

        return EmulatedDevice(spec, placement, card)
    here = world() if placement.store_name else None  # Under torchrun, a bare `cuda` counts within each machine.
    device = device_named(placement.device, here.local_rank if here else 0)
    return CudaDevice(spec, device) if device.type == "cuda" else CpuDevice(spec, device)
