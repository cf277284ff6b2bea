"""Speculative decoding in one page, with no cache, batch or scheduler. Read this before `runtime/speculation`.

The token at a position is the argmax of the logits plus noise that depends only on the seed and that position. The
drafter uses the same noise, so verifying a draft is comparing two tokens, and the output is that of plain decoding.
`tests/test_speculation.py` holds the engine's rounds equal to these.
"""

import torch


def sample(logits, position, temperature, noise):
    """The token at `position`, from the `logits` of the row before it. `noise(position)` is [vocabulary] Gumbel."""
    scores = logits / temperature + noise(position) if temperature else logits
    return int(scores.argmax())


@torch.no_grad()
def logits_of(model, tokens):
    """[len(tokens), vocabulary]: row i scores the token after tokens[i]."""
    return model(torch.tensor([tokens])).logits[0]


def speculative_round(target, drafter, committed, depth, temperature, noise):
    """The tokens that one round commits: the accepted drafts, and then one of the target's own."""
    # Propose: the drafter lengthens the tail by one token a forward. (`Proposer`, then `Speculator.join`.)
    tail = []
    for position in range(len(committed), len(committed) + depth):
        tail.append(sample(logits_of(drafter, committed + tail)[-1], position, temperature, noise))

    # One forward of the target scores every position of the tail, and one more. (A scheduler's `Chunk`.)
    rows = logits_of(target, committed + tail)[len(committed) - 1 :]

    # Verify: keep the target's tokens up to the first that differs from its draft. (`Speculator.verify`.)
    gained = []
    for row, draft in zip(rows, [*tail, None], strict=True):
        gained.append(sample(row, len(committed) + len(gained), temperature, noise))
        if gained[-1] != draft:
            break
    return gained


def generate(target, drafter, prompt, new_tokens, depth, temperature=0.0, noise=None):
    """Yields each step's tokens. The prompt's step has no drafts, and the last position needs none."""
    committed = list(prompt)
    while (remaining := len(prompt) + new_tokens - len(committed)) > 0:
        drafts = 0 if committed == prompt else min(depth, remaining - 1)
        gained = speculative_round(target, drafter, committed, drafts, temperature, noise)
        committed += gained
        yield gained
