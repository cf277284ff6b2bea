"""Which devices a plan is for. The cost models take all devices to be alike, so a mixture is refused."""

from collections.abc import Collection

import torch

from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import device_named, device_names, emulated_card, listed_devices
from runtime.executor.emulated.card import Card, path_of, read_card


def _refuse_a_mixture(kinds: Collection[str]) -> None:
    if len(kinds) > 1:
        raise ValueError(
            f"a plan is for devices of one kind, and these are {' and '.join(kinds)}; name one kind with --device"
        )


def card_of(options: EngineOptions) -> Card:
    """The emulated card that every worker has."""
    cards = [str(emulated_card(name)) for name in listed_devices(options.device)]
    _refuse_a_mixture({path_of(card).resolve(): card for card in cards}.values())
    return read_card(cards[0])


def devices_present(options: EngineOptions, wanted: int) -> list[torch.device]:
    """The distinct real devices that `wanted` workers would run on here. All of a CPU's cores are one device."""
    names = device_names(options.device, wanted)
    devices = list(dict.fromkeys(device_named(name, worker) for worker, name in enumerate(names)))
    kinds = [torch.cuda.get_device_name(each) if each.type == "cuda" else "a CPU" for each in devices]
    _refuse_a_mixture(dict.fromkeys(kinds))
    if devices[0].type == "cuda" and "," in options.device and len(devices) < wanted:
        raise ValueError(f"a plan gives each worker a GPU of its own, and --device {options.device} repeats one")
    return devices
