"""Settles what the options and the cards' files say of a run on emulated cards."""

from pathlib import Path

from runtime.engine.config.groups import DeviceOptions
from runtime.executor.devices import emulated_cards
from runtime.executor.spec import Emulation

USUAL_ACCEPTANCE = 0.7


def emulation_of(options: DeviceOptions) -> Emulation | None:
    """The emulation's settings, or None on real devices."""
    if not options.emulated:
        return None
    from runtime.executor.emulated.drafts import DraftRecord  # A real device loads none of the emulation.

    slowdowns = {card.slowdown for card in emulated_cards(options.device)}
    if len(slowdowns) > 1:
        raise ValueError(f"emulated cards share one clock, and these have the slowdowns {sorted(slowdowns)}")
    record = options.scripted_drafts and str(Path(options.scripted_drafts).expanduser().absolute())
    acceptance = DraftRecord.read(record).acceptance if record else USUAL_ACCEPTANCE
    if options.scripted_acceptance is not None:
        acceptance = options.scripted_acceptance
    return Emulation(acceptance, record, options.emulated_slowdown or slowdowns.pop())
