"""Opens the device that a rank's placement names."""

from runtime.executor.devices import device_named, emulated_card
from runtime.executor.devices.interface import Device
from runtime.executor.devices.real import CpuDevice, CudaDevice
from runtime.executor.processes.torchrun import world
from runtime.executor.spec import ExecutorSpec, RankPlacement


def open_device(spec: ExecutorSpec, placement: RankPlacement) -> Device:
    if card := emulated_card(placement.device):
        from runtime.executor.emulated.device import EmulatedDevice  # A real device loads none of the emulation.

        return EmulatedDevice(spec, placement, card)
    here = world() if placement.store_name else None  # Under torchrun, a bare `cuda` counts within each machine.
    device = device_named(placement.device, here.local_rank if here else 0)
    return CudaDevice(spec, device) if device.type == "cuda" else CpuDevice(spec, device)
