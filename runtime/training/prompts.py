"""Training prompts of many kinds and lengths, made from text that the model itself writes.

Left alone, a chat model asks itself short, similar questions. An adapter trained on those copies poorly from a long
prompt, and the length predictor never sees a short answer. So the model is started off with different words, and
also writes passages, on which tasks are set.
"""

import random
import re
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from runtime.api.intake import Prompt
from runtime.api.text.chat import ChatTemplate
from runtime.api.text.tokenizer import Tokenizer

# The model continues these beginnings, and what it writes becomes a prompt or part of one.
_QUESTIONS = ("Who", "Who was the", "Who played", "When did", "When was the", "Where is", "Where did", "Which",
              "What is the", "What was the name of", "How many", "How long", "What does", "Is", "Why")  # fmt: skip
_REQUESTS = ("", "", "", "Write a", "Explain", "Give me", "Describe", "Imagine", "You are", "List", "How do I",
             "Mary has", "Tom buys", "A shop sells", "A class has", "If a", "Jane earns $", "There are")  # fmt: skip
_PASSAGES = ("(CNN) --", "LONDON (Reuters) -", "Police have", "A man who", "The government", "The club", "Researchers",
             "The film was", "The song was", "The city of", "In 19", "In 20", "Born in", "The first", "The series",
             "The company", "During the war,", "Last week,", "The species", "She was")  # fmt: skip
_FOREIGN = {
    "German": (
        "Die Polizei hat",
        "Die Stadt ist",
        "Er sagte, dass",
        "Es gibt viele",
        "Wir haben uns",
        "Nach dem Spiel",
    ),
    "French": ("Le président a", "Il y a beaucoup"),
    "Spanish": ("El gobierno ha", "La ciudad es"),
}
# These tasks are set on what the model has written.
_ON_A_SENTENCE = ("Translate into {language}: {text}", "Rewrite this: {text}", "Correct the grammar: {text}")
_ON_FOREIGN_TEXT = ("Translate from {language} into English: {text}", "Translate to English:\n{text}")
_ON_A_PASSAGE = ("Summarize this:\n\n{text}", "Summarize: {text}", "{text}\n\nWhat is the main point of this text?",
                 "{text}\n{question}", "{text}\n\nQuestion: {question}", "Answer from the text. {question}\n\n{text}",
                 "Extract the names and dates:\n{text}")  # fmt: skip
_SHARES = {"question": 24, "request": 26, "foreign": 14, "passage": 6, "task": 30}
_KEPT = 256  # At most this many passages, and as many questions, are kept to set tasks on.


class Material(NamedTuple):
    """The start of a text for the model to continue. Hand what it writes to `PromptWriter.wrote`."""

    kind: str  # "question", "request", "passage" or a language
    start: str
    tokens: list[int]
    max_tokens: int


class PromptWriter:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        vocab_size: int,
        given: Iterator[Prompt],
        rng: random.Random,
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._template_kwargs = template_kwargs
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._given = given
        self._rng = rng
        self._ready: deque[Prompt] = deque()
        self._passages: deque[str] = deque(maxlen=_KEPT)
        self._questions: deque[str] = deque(maxlen=_KEPT)
        self._opening = ""  # a conversation, up to where the user's words begin
        if template_kwargs and not template:
            raise ValueError("--chat-template-kwargs needs a model with a chat template")
        if template:
            # A base model has no turns, which is an error only if the user gave variables for them.
            with nullcontext() if template_kwargs else suppress(ValueError):
                self._opening = str(template.apply(self._user("\0")).text).partition("\0")[0]

    def _user(self, text: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}], "chat_template_kwargs": self._template_kwargs}

    def next(self) -> Prompt | Material:
        """The next prompt to answer, or the next text to continue into one. The given prompts come first."""
        rng = self._rng
        if prompt := (self._ready.popleft() if self._ready else next(self._given, None)):
            return prompt
        if not self._opening:  # Without a chat template, the model's own text is both prompt and answer.
            return {"prompt_token_ids": [rng.randrange(self._vocab_size)]}
        kind = rng.choices(list(_SHARES), weights=list(_SHARES.values()))[0]
        if kind == "task" and self._passages and self._questions:
            return self._user(self._task())
        if kind == "question":
            return self._material(kind, self._opening, _QUESTIONS, 24)
        if kind == "request":
            return self._material(kind, self._opening, _REQUESTS, 80)
        if kind == "foreign":
            language = rng.choices(list(_FOREIGN), [len(starts) for starts in _FOREIGN.values()])[0]
            return self._material(language, "", _FOREIGN[language], rng.randrange(16, 64))
        return self._material("passage", "", _PASSAGES, 192)

    def _material(self, kind: str, context: str, starts: tuple[str, ...], max_tokens: int) -> Material:
        assert self._tokenizer
        start = self._rng.choice(starts)
        tokens = self._tokenizer.encode(context + start, add_special_tokens=not context)
        return Material(kind, start, tokens, max_tokens)

    def _task(self) -> str:
        rng = self._rng
        if rng.random() < 0.3:
            sentence = rng.choice(re.split(r"(?<=[.!?])\s+", rng.choice(self._passages)))
            return rng.choice(_ON_A_SENTENCE).format(text=sentence, language=rng.choice(list(_FOREIGN)))
        text = "\n".join(rng.choices(self._passages, k=rng.choice((1, 1, 2, 3, 4))))
        return rng.choice(_ON_A_PASSAGE).format(text=text, question=rng.choice(self._questions))

    def wrote(self, material: Material, continuation: str) -> None:
        """Takes what the model wrote. A passage is kept to set tasks on, and any other text becomes a prompt."""
        text = (material.start + continuation).strip()
        if not text:
            return
        if material.kind == "passage":
            self._passages.append(text)
            return
        if material.kind == "question":
            text = "".join(text.partition("?")[:2])
            self._questions.append(text)
            if self._rng.random() < 0.3:  # Some questions look as if typed into a search box.
                text = text.lower().rstrip("?")
        elif material.kind in _FOREIGN:
            text = text.partition("\n")[0]
            whole_sentences = text[: text.rfind(".") + 1] or text + "."
            text = self._rng.choice(_ON_FOREIGN_TEXT).format(text=whole_sentences, language=material.kind)
        self._ready.append(self._user(text))
