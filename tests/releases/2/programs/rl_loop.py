"""Teaches a model to answer with digits, by policy gradients: python examples/rl_loop.py MODEL

Outrider makes the rollouts, and transformers trains. As in GRPO, a sample is judged against its siblings.
"""

import argparse
import statistics

import torch
from transformers import AutoModelForCausalLM

from runtime import LLM, CompletionOutput, RequestOutput, SamplingParams

PROMPTS = ["My favourite number is", "The password is"]
ROLLOUTS = SamplingParams(n=8, max_tokens=12, ignore_eos=True, logprobs=0)


def reward(sample: CompletionOutput) -> float:
    return sum(character.isdigit() for character in sample.text) / max(1, len(sample.text))


def rollout_logprobs(group: RequestOutput) -> torch.Tensor:
    """[samples, new tokens], as they were when the tokens were drawn."""
    return torch.tensor(
        [
            [choices[token].logprob for token, choices in zip(sample.token_ids, sample.logprobs or (), strict=True)]
            for sample in group.outputs
        ]
    )


def policy_logprobs(policy: torch.nn.Module, group: RequestOutput) -> torch.Tensor:
    """[samples, new tokens], with gradients."""
    tokens = torch.tensor([group.prompt_token_ids + sample.token_ids for sample in group.outputs])
    first = len(group.prompt_token_ids)
    logits = policy(tokens).logits[:, first - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, first:, None])[..., 0]


def main(model: str, steps: int, rate: float) -> None:
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimiser = torch.optim.Adam(policy.parameters(), lr=rate)
    with LLM(model, dtype="float32", seed=0) as llm:
        for step in range(steps):
            groups = llm.generate(PROMPTS, ROLLOUTS, use_tqdm=False)
            gap = 0.0
            for group in groups:
                rewards = torch.tensor([reward(sample) for sample in group.outputs])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
                log_ratios = policy_logprobs(policy, group) - rollout_logprobs(group)
                (-advantages[:, None] * log_ratios.exp()).mean().backward()
                gap = max(gap, log_ratios.abs().max().item())
            optimiser.step()
            optimiser.zero_grad()
            llm.update_weights(policy.named_parameters())
            mean = statistics.mean(reward(sample) for group in groups for sample in group.outputs)
            print(f"step {step}: reward {mean:.3f}, largest gap between the two logprobs {gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-5, help="of learning")
    main(**vars(parser.parse_args()))
