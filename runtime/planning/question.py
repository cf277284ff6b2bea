"""Turns what a user asks of a plan into a search: describes the models, and finds or measures the hardware's times."""

from dataclasses import dataclass, replace
from pathlib import Path

from runtime.engine.config.draft import draft_config_for
from runtime.engine.config.emulation import USUAL_ACCEPTANCE, emulation_of
from runtime.engine.config.groups import SCRIPTED
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.executor.devices import device_names, listed_devices
from runtime.executor.emulated.drafts import DraftRecord, DraftScript
from runtime.pipeline.adapter import AdapterConfig
from runtime.planning.emulated import EmulatedHardware
from runtime.planning.hardware import CARDS_A_MACHINE, Hardware
from runtime.planning.profile import Profile, shape_of
from runtime.planning.profiled import ProfiledHardware
from runtime.planning.search import Adapter, Goal, Prediction, Search
from runtime.planning.serving import Workload

_SCRIPTED_DROPS = 0.0, 0.1, 0.2, 0.3, 0.5, 0.7


@dataclass
class Question:
    options: EngineOptions
    prompt_tokens: int
    new_tokens: int
    draft_model: str | None = None
    adapter_folder: str | None = None
    acceptance: float | None = None
    profile: Path | None = None
    save_profile: Path | None = None

    def __post_init__(self) -> None:
        if self.adapter_folder == SCRIPTED and not self.options.emulated and not Path(SCRIPTED).exists():
            raise ValueError(f"--adapter {SCRIPTED} needs emulated cards")
        # A step's time does not depend on the weights' values, so only an adapter, which is tied to them, needs any.
        if self.profile or not self.adapter_folder:
            self.options = replace(self.options, load_format="dummy")
        self._config = config = config_for(self.options)
        if (length := self.prompt_tokens + self.new_tokens) > config.context:
            raise ValueError(f"a request of {length} tokens is beyond the {config.context} positions of {config.name}")
        self._draft = draft_config_for(self.options, self.draft_model, config) if self.draft_model else None
        if self._draft and length > self._draft.context:
            raise ValueError(
                f"the draft {self._draft.name} has {self._draft.context} positions, too few for {length} tokens"
            )
        emulation = emulation_of(self.options)
        acceptance = emulation.acceptance if emulation else USUAL_ACCEPTANCE
        acceptance = acceptance if self.acceptance is None else self.acceptance
        script = DraftScript(DraftRecord.read(self.options.scripted_drafts), acceptance)
        self._workload = Workload(self.prompt_tokens, self.new_tokens, acceptance)
        self._adapter = self._adapter_in(self.adapter_folder, script) if self.adapter_folder else None

    def _adapter_in(self, folder: str, script: DraftScript) -> Adapter:
        """The adapter with its accuracies: the script's on emulated cards, and otherwise its training report's."""
        if self.options.emulated:
            return Adapter(folder, None, {drop: script.accuracy_after_dropping(drop) for drop in _SCRIPTED_DROPS})
        adapter = AdapterConfig.read(folder)
        if not (measured := adapter.report.get("held out")):
            raise ValueError(f"the adapter in {folder} has no training report, so a plan cannot tell its accuracy")
        by_percentage = measured["accuracy after dropping the least confident"]
        kept = {int(drop.removesuffix("%")) / 100: accuracy for drop, accuracy in by_percentage.items()}
        return Adapter(folder, adapter.stages, {0.0: measured["accuracy"]} | kept)

    def _saved_profile(self, path: Path) -> Profile:
        profile = Profile.read(path)
        if profile.shape != shape_of(self._config):
            raise ValueError(f"{path} is a profile of {profile.model}, which has another shape or dtype")
        if self._draft and profile.draft_model != self._draft.name:
            raise ValueError(f"{path} was not measured with the draft {self._draft.name}")
        return profile

    def _hardware(self, devices: int) -> Hardware:
        context = int(self._workload.context)
        if self.options.emulated and not self.profile:
            emulated = EmulatedHardware(self.options, self._config, self._draft, devices)
            if self.save_profile:
                emulated.profile(context).write(self.save_profile)
            return emulated
        if self.profile:
            profile = self._saved_profile(self.profile)
        else:
            from runtime.planning.profiler import Profiler  # It imports the whole engine.

            profile = Profiler(self.options, self._config, devices, context).measure(self._draft, self.adapter_folder)
        if self.save_profile:
            profile.write(self.save_profile)
        return ProfiledHardware(profile, self._config, self._draft, devices, context)

    def search(self, devices: int) -> Search:
        device_names(self.options.device, devices)  # This refuses a list of another length.
        return Search(self._hardware(devices), self._config, self._workload, self._draft, self._adapter)

    def search_for(self, goal: Goal, devices: int | None) -> tuple[Search, list[Prediction]]:
        """The search of the user's devices; and for a rate of arrivals, the fewest of each kind that would serve it.

        With no number of devices, the search is of those that are listed, or else of that fewest number.
        """
        if (listed := len(listed_devices(self.options.device))) > 1:
            devices = devices or listed
        search = self.search(devices or CARDS_A_MACHINE)
        if not goal.requests_per_second:
            return search, []
        largest = min(max(devices or 0, CARDS_A_MACHINE), 2 * CARDS_A_MACHINE)
        found = (search.fewest_devices(kind, goal, largest) for kind in dict.fromkeys(search.hardware.devices))
        fewest = [each for each in found if each]
        if fewest and not devices:
            search.hardware.devices = fewest[0].layout.devices
        return search, fewest
