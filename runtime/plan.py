"""Predicts the speed of each way to run a model on some devices, and prints the commands for the fastest."""

import argparse
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from runtime.api.flags import Parser, add_flags, given, run_command
from runtime.checks import check_integer, check_number
from runtime.engine.config.options import EngineOptions
from runtime.model.shapes import bundled_shape

_OPTIONS = (
    "model", "dtype", "device", "load_format", "max_model_len", "gpu_memory_utilization", "lora", "quantization",
    "kv_cache_dtype", "revision",
)  # fmt: skip


def shared_flags(arguments: argparse.Namespace, options: EngineOptions) -> list[str]:
    """The flags that the commands for all layouts share."""
    from runtime.executor.devices import listed_devices

    shared = given(arguments, EngineOptions)
    if len(set(names := listed_devices(options.device))) == 1 and "device" in shared:
        shared["device"] = names[0]  # One name suits a layout with any number of workers.
    if arguments.devices > 1 and re.fullmatch(r"cuda:\d+", options.device):  # That GPU stood in for several like it.
        del shared["device"]
    if options.emulated:
        shared["scripted_acceptance"] = arguments.acceptance
    return [word for name, value in shared.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def _plan(arguments: argparse.Namespace) -> int:
    if getattr(arguments, "device", "").startswith("emulated:") or bundled_shape(arguments.model):
        arguments.load_format = getattr(arguments, "load_format", "dummy")
    options = EngineOptions(**given(arguments, EngineOptions))
    for name in ("devices", "concurrency", "prompt_tokens", "new_tokens"):
        check_integer(f"--{name.replace('_', '-')}", getattr(arguments, name), 1, 4096 if name == "devices" else 2**31)
    check_number("--acceptance", arguments.acceptance, 0, 1)
    if arguments.save_profile and not arguments.save_profile.parent.is_dir():
        raise ValueError(f"cannot write {arguments.save_profile}: its folder does not exist")
    from runtime.engine.config.draft import draft_config_for
    from runtime.engine.config.target import config_for
    from runtime.executor.devices import device_names
    from runtime.pipeline.adapter import AdapterConfig
    from runtime.planning.advice import advise
    from runtime.planning.emulated import emulated_profile
    from runtime.planning.hardware import card_of
    from runtime.planning.layouts import LayoutPredictor, Workload
    from runtime.planning.profile import Profile, shape_of
    from runtime.planning.profiler import Profiler

    device_names(options.device, arguments.devices)  # This refuses a list of another length.
    if options.emulated:
        card_of(options)  # This refuses a mixture, even with a saved profile.
    source = replace(options, load_format="dummy") if arguments.profile else options  # A profile needs no weights.
    config = config_for(source)
    draft = draft_config_for(source, arguments.draft, config) if arguments.draft else None
    adapter = None
    if folder := arguments.adapter_folder:
        replace(options, adapter=folder, pipeline_parallel_size=2)  # This refuses an adapter that cannot run here.
        scripted = AdapterConfig.scripted(config, 2, arguments.acceptance) if options.emulated else None
        adapter = folder, scripted or AdapterConfig.read(folder)
    workload = Workload(arguments.concurrency, arguments.prompt_tokens, arguments.new_tokens, arguments.acceptance)
    if arguments.profile:
        profile = Profile.read(arguments.profile)
        if profile.shape != shape_of(config):
            raise ValueError(f"{arguments.profile} is a profile of {profile.model}, which has another shape or dtype")
        if draft and profile.draft_model != draft.name:
            raise ValueError(f"{arguments.profile} was not measured with the draft {draft.name}")
    else:
        context = workload.prompt_tokens + workload.new_tokens // 2
        if options.emulated:
            profile = emulated_profile(options, config, arguments.devices, context, draft)
        else:
            profile = Profiler(options, config, arguments.devices, context).measure(draft, arguments.adapter_folder)
        if arguments.save_profile:
            profile.write(arguments.save_profile)
    ranking, left_out = LayoutPredictor(profile, config, workload, draft, adapter).rank(arguments.devices)
    if not ranking:
        raise ValueError(f"{config.name} and one request do not fit on {arguments.devices} such device(s)")
    model_flags = shared_flags(arguments, options)
    print(advise(ranking, left_out, profile, workload, arguments.devices, model_flags))
    return 0


def main() -> None:
    parser = Parser("runtime.plan", __doc__)
    parser.add_argument("--devices", type=int, required=True, help="GPUs, or on a CPU, shares of the cores")
    parser.add_argument("--draft-model", dest="draft", help="also consider speculation and pools with this draft")
    parser.add_argument(
        "--adapter", dest="adapter_folder", help="also consider speculative parallelism with this adapter"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", type=Path, help="read a saved profile, and measure nothing")
    source.add_argument("--save-profile", type=Path, help="save what is measured here")
    parser.add_argument("--concurrency", type=int, default=32, help="requests at once (default: 32)")
    parser.add_argument("--prompt-tokens", type=int, default=128, help="of a typical request (default: 128)")
    parser.add_argument("--new-tokens", type=int, default=128, help="of a typical request (default: 128)")
    parser.add_argument(
        "--acceptance",
        type=float,
        default=0.7,
        help="the draft model's, as a job's summary gives it; on emulated cards, an adapter's too (default: 0.7)",
    )
    add_flags(parser, EngineOptions, "engine", only=_OPTIONS)
    run_command(partial(_plan, parser.parse_command()))


if __name__ == "__main__":
    main()
