"""Times OpenVINO GenAI for `bench.throughput`. It runs in OpenVINO's own environment, so it imports nothing of ours.

Its arguments are a GGUF file and its properties, as JSON. Each input line has prompts and a number of new tokens.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def seconds(pipeline: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """To the first token, and from there to the last. One step takes every prompt."""
    config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    started = time.perf_counter()
    handles = [
        pipeline.add_request(index, openvino.Tensor(np.array([prompt])), config) for index, prompt in enumerate(prompts)
    ]
    ends = []
    while pipeline.has_non_finished_requests():
        pipeline.step()
        ends.append(time.perf_counter())
    assert len(ends) == new_tokens and len(handles) == len(prompts)  # a request ends when its handle goes
    return ends[0] - started, ends[-1] - ends[0]


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 16384
    scheduler.cache_size = 2
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", json.loads(sys.argv[2]))
    warm_batches = set()
    for prompts, new_tokens in map(json.loads, sys.stdin):
        if len(prompts) not in warm_batches:  # it compiles for each shape
            seconds(pipeline, prompts, 2)
            warm_batches.add(len(prompts))
        print("seconds", *seconds(pipeline, prompts, new_tokens), flush=True)


if __name__ == "__main__":
    main()
