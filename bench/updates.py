"""How long `update_weights` takes, beside loading the same weights, and what `sleep` gives back."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import psutil
import torch

from bench.common import SMOL, device_of, exactly, model_options, parse, parser_for, report
from runtime import LLM
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.kernels import kernels_for
from runtime.model.decoder import Stage
from runtime.model.loading.checkpoint import HEAD
from runtime.model.loading.lora import open_weights
from runtime.model.weight_updates.updates import tensor_shapes


def _seconds_after(pause: float, run: Callable[[], object]) -> float:
    """A virtual machine takes freed pages back within seconds. With no pause, a step would gain by the last one's."""
    time.sleep(pause)
    started = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _gigabytes_held(device: torch.device) -> float:
    return (torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss) / 1e9


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("360M"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pause", type=float, default=3, help="seconds before each step")
    args = parse(parser, model="tiny", repeats=1, pause=0)
    seconds_of = partial(_seconds_after, args.pause)
    options = model_options(args.model) | {"device": args.device}
    device = device_of(args)
    config = config_for(EngineOptions(**options))
    stored = partial(open_weights, config, options["load_format"], device)
    shapes = tensor_shapes(config, None)
    trainer = {
        name: stored().read(name, shapes[name]).clone() for name in shapes if name != HEAD or not config.tied_head
    }
    laps: dict[str, list[float]] = defaultdict(list)
    with LLM(**options) as llm:
        for _ in range(args.repeats):
            laps["reading and packing the weights alone"].append(
                seconds_of(lambda: Stage(config, stored(), kernels_for(device)))
            )
            laps["a new engine"].append(seconds_of(lambda: LLM(**options).close()))
            laps["update_weights"].append(seconds_of(lambda: llm.update_weights(trainer)))
            llm.generate([1, 2, 3], exactly(2))
            awake = _gigabytes_held(device)
            laps["sleep"].append(seconds_of(llm.sleep))
            given_back = awake - _gigabytes_held(device)
            laps["wake_up"].append(seconds_of(llm.wake_up))
    times = [
        {"step": name, "seconds": statistics.median(each), "least": min(each), "most": max(each)}
        for name, each in laps.items()
    ]
    memory = {"weights GB": sum(each.nbytes for each in trainer.values()) / 1e9, "GB that sleep gives back": given_back}
    report(args, {args.model: times, "Memory": [memory]})


if __name__ == "__main__":
    main()
