"""Streams several prompts at once: python examples/async_streams.py MODEL"""

import asyncio
import sys

from runtime import AsyncLLM, SamplingParams

PROMPTS = ["Once upon a time", "The capital of France is", "def fibonacci(n):"]


async def complete(llm: AsyncLLM, prompt: str) -> str:
    text = ""
    async for update in llm.stream(prompt, SamplingParams(temperature=0, max_tokens=24)):
        text += update.outputs[0].text  # only what is new; a server would send it on here
    return text


async def main(model: str) -> None:
    async with AsyncLLM(model) as llm:
        texts = await asyncio.gather(*(complete(llm, prompt) for prompt in PROMPTS))
    for prompt, text in zip(PROMPTS, texts, strict=True):
        print(f"{prompt!r} -> {text!r}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
