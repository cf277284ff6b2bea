"""Devices by name, and which one each worker of a replica computes on. `interface.py` says what a device does."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from runtime.executor.memory import free_host_bytes
from runtime.executor.processes.torchrun import world

if TYPE_CHECKING:
    from runtime.executor.emulated.card import Card

_EMULATED = re.compile(r"emulated:(.+?)(#\d+)?")  # The number tells a machine's cards apart.


def emulated_card(name: str) -> str | None:
    """The card's name or file, if `name` is that of an emulated device."""
    return match[1] if (match := _EMULATED.fullmatch(name)) else None


def is_cpu(name: str) -> bool:
    return name == "cpu" or (name == "auto" and not torch.cuda.device_count())


def device_named(name: str, worker: int = 0) -> torch.device:
    """Where a worker's tensors lie. A bare `cuda` deals workers out over the GPUs, and emulated cards use the CPU."""
    if emulated_card(name):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise ValueError(f"device must be auto, cpu, cuda, cuda:N or emulated:CARD, not {name!r}")
    if is_cpu(name):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = int(match[1]) if match[1] else worker % max(gpus, 1)
    if index >= gpus:
        raise ValueError(f"device {name} was asked for, but torch {torch.__version__} sees {gpus} GPU(s)")
    if not torch.cuda.is_available():  # The count came from the driver's tools, which work with any version.
        raise ValueError(
            f"torch {torch.__version__} cannot use this GPU, most likely because the NVIDIA driver is too old for "
            f"CUDA {torch.version.cuda}: update the driver, install a torch built for its CUDA, or use device cpu"
        )
    return torch.device("cuda", index)


def listed_devices(option: str) -> list[str]:
    """The entries of the `device` option."""
    return [name.strip() for name in option.split(",")]


def device_names(option: str, workers: int) -> list[str]:
    """The name of each worker's device, from the `device` option."""
    names = listed_devices(option)
    if len(names) not in (1, workers):
        raise ValueError(f"device lists {len(names)} devices for {workers} worker(s)")
    return names * (workers // len(names))


def first_device(option: str) -> torch.device:
    return device_named(listed_devices(option)[0])


class ReplicaPlacement(NamedTuple):
    """Where one replica runs."""

    devices: Sequence[str]  # one for each worker
    host_bytes: int  # the replica's share of the machine's free memory
    sharing_replicas: int = 1  # the most replicas that share any one of those devices
    torchrun_ranks: Sequence[int] = ()  # the replica's ranks, if each is one of torchrun's processes


def _read_card(card: str) -> "Card":
    from runtime.executor.emulated.card import read_card  # A real device loads none of the emulation.

    return read_card(card)


def emulated_cards(option: str) -> list["Card"]:
    """The figures of each emulated card that the `device` option lists."""
    return [_read_card(card) for card in map(emulated_card, listed_devices(option)) if card]


def card_bytes(name: str) -> int | None:
    """The total memory of the named device, or None for a CPU."""
    if card := emulated_card(name):
        return _read_card(card).memory_bytes
    device = device_named(name)
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _host_bytes(device: str) -> int:
    if card := emulated_card(device):
        return _read_card(card).host_bytes
    return free_host_bytes()


def _on_one_machine(names: list[str], workers: int, replica: int) -> ReplicaPlacement:
    """Places one of a machine's replicas. `names` has the devices of the workers of them all."""
    devices = [
        f"{name}#{worker}" if emulated_card(name) else str(device_named(name, worker))
        for worker, name in enumerate(names)
    ]
    by_replica = [devices[first : first + workers] for first in range(0, len(devices), workers)]
    own = by_replica[replica]
    sharing_replicas = max(sum(device in each for each in by_replica) for device in own)
    return ReplicaPlacement(own, min(map(_host_bytes, own)) // len(by_replica), sharing_replicas)


def place_replica(
    option: str, workers: int, replica: int = 0, replicas: int = 1, spans_torchrun: bool = False
) -> ReplicaPlacement:
    """Places a replica. torchrun starts a process for each replica, which starts its workers, or one for each rank."""
    names = device_names(option, replicas * workers)
    here = world()
    if here is None or not spans_torchrun:
        return _on_one_machine(names, workers, replica)
    if here.size == replicas:
        first = (replica - here.local_rank) * workers
        return _on_one_machine(names[first : first + here.local_size * workers], workers, here.local_rank)
    ranks = range(replica * workers, (replica + 1) * workers)
    all_machines = min(map(_host_bytes, names)) * here.size // here.local_size  # Machines are taken to be alike.
    return ReplicaPlacement([names[rank] for rank in ranks], all_machines // replicas, torchrun_ranks=ranks)
