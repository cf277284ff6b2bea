"""GRPO with TRL, on rollouts from Outrider: pip install trl, and then python examples/trl_grpo.py"""

import argparse
import tempfile
from functools import partial
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from runtime import LLM, SamplingParams

PROMPTS = ["My favourite number is", "The password is"]


def digits(completions: list[str], **_: Any) -> list[float]:
    """The reward: the share of a completion's characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def rollouts(llm: LLM, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
    """TRL repeats each prompt for its group of completions. The prefix cache computes it once."""
    llm.update_weights(trainer.model)
    config = trainer.args
    params = SamplingParams(temperature=config.temperature, max_tokens=config.max_completion_length, logprobs=0)
    results = llm.generate(prompts, params, use_tqdm=False)
    samples = [result.outputs[0] for result in results]
    return {
        "prompt_ids": [result.prompt_token_ids for result in results],
        "completion_ids": [sample.token_ids for sample in samples],
        "logprobs": [
            [choices[token].logprob for token, choices in zip(sample.token_ids, sample.logprobs or (), strict=True)]
            for sample in samples
        ],
    }


def main(model: str, steps: int, rate: float) -> None:
    llm = LLM(model, dtype="float32", seed=0, logprobs_mode="processed_logprobs", gpu_memory_utilization=0.3)
    with llm, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=rate,
            num_generations=8,
            per_device_train_batch_size=16,
            max_completion_length=12,
            temperature=0.9,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
        )
        prompts = Dataset.from_dict({"prompt": PROMPTS})
        GRPOTrainer(model, digits, config, prompts, rollout_func=partial(rollouts, llm)).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2e-5, help="of learning")
    main(**vars(parser.parse_args()))
