"""Whether greedy float32 tokens are transformers' own, on real checkpoints. It exits with 1 if any differ."""

import gc
import sys

import torch

from bench import peers
from bench.common import SMOL, Row, device_of, parse, parser_for, report
from runtime import LLM, SamplingParams

_MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B")
_QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a list.", "Übersetze: it is raining 🌧.")


def compare(model: str, new_tokens: int, device: torch.device) -> Row:
    """One after the other, so that only one copy of the model is in memory."""
    conversations = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    with LLM(model, dtype="float32", device=str(device), max_model_len=1024, kv_cache_tokens=2048) as llm:
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=new_tokens))
    gc.collect()
    reference = peers.load_transformers(model, torch.float32, device)
    equal = 0
    for result in results:
        prompt = torch.tensor([result.prompt_token_ids], device=device)
        ours = result.outputs[0].token_ids
        theirs = reference.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=new_tokens
        )
        equal += theirs[0, prompt.shape[1] :].tolist() == ours
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    return {"model": model, "conversations": len(results), "equal": equal, "tokens": tokens}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--new-tokens", type=int, default=32)
    args = parse(parser, models=[SMOL.format("135M")], new_tokens=2)
    rows = [compare(model, args.new_tokens, device_of(args)) for model in args.models]
    report(args, {"Greedy tokens in float32, beside transformers": rows})
    sys.exit(any(row["equal"] < row["conversations"] for row in rows))


if __name__ == "__main__":
    main()
