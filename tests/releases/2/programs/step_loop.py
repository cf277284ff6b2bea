"""Drives the engine from a host's own loop: python examples/step_loop.py MODEL"""

import sys

from runtime import LLM, SamplingParams


def main(model: str) -> None:
    with LLM(model) as llm:
        llm.add_request("short", "The capital of France is", SamplingParams(max_tokens=8, ignore_eos=True))
        llm.add_request("long", "Once upon a time", SamplingParams(max_tokens=200, ignore_eos=True))
        texts = {"short": "", "long": ""}
        while llm.has_unfinished_requests():
            for update in llm.step():
                output = update.outputs[0]
                texts[update.request_id] += output.text
                if update.finished:
                    print(f"{update.request_id} ({output.finish_reason}): {texts[update.request_id]!r}")
                    llm.abort("long")  # the first to finish wins


if __name__ == "__main__":
    main(sys.argv[1])
