"""The prompts that a model is made to write for its own training."""

import random

from runtime.api.request import PromptTokens
from runtime.training.prompts import Material, PromptWriter


class ChatTokenizer:
    def apply(self, prompt):
        return PromptTokens(f"<user>{prompt['messages'][0]['content']}</user>", [])

    def encode(self, text, add_special_tokens):
        return list(text.encode())


def test_given_prompts_come_first_and_then_short_and_long_ones():
    writer = PromptWriter(ChatTokenizer(), ChatTokenizer(), 256, iter([{"prompt": "mine"}]), random.Random(0))
    assert writer.next() == {"prompt": "mine"}
    texts = []
    for _ in range(500):
        if isinstance(work := writer.next(), Material):
            assert bytes(work.tokens).startswith(b"<user>") == (work.kind in ("question", "request"))
            writer.wrote(work, " {braces}? Yes." * (work.max_tokens // 4))
        else:
            texts.append(work["messages"][0]["content"])
    assert min(map(len, texts)) < 20 and max(map(len, texts)) > 2000 and all("{braces}" in text for text in texts[:3])


def test_a_model_with_no_chat_template_goes_on_from_a_token():
    (token,) = PromptWriter(None, None, 5, iter(()), random.Random(0)).next()["prompt_token_ids"]
    assert 0 <= token < 5
