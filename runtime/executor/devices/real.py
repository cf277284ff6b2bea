"""The devices that really compute, a CPU and a CUDA GPU, and the choice of a rank's device by its name."""

import gc
import socket

import torch

from runtime.executor.devices import device_named, emulated_card
from runtime.executor.devices.interface import Device
from runtime.executor.processes.torchrun import world
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels.cores import thread_limit
from runtime.model.graphs import Recorder, cuda_recorder
from runtime.model.runner import Runner


class CpuDevice(Device):
    asynchronous = False
    identity = f"cpu {socket.gethostname()}"

    def describe(self, transport: str) -> str:
        return f"cpu with {self.kernels.name} kernels on up to {thread_limit()} thread(s){transport}"


class CudaDevice(Device):
    asynchronous = True

    @property
    def identity(self) -> str:  # type: ignore[override]
        return f"gpu {torch.cuda.get_device_properties(self.torch_device).uuid}"

    def describe(self, transport: str) -> str:
        return f"{self.torch_device} with {self.kernels.name} kernels{transport}"

    def recorder(self) -> Recorder | None:
        return cuda_recorder(self.torch_device) if self.kernels.can_be_captured else None

    def warm_up(self, runner: Runner) -> None:
        runner.warm_up()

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
