"""Speculative decoding on the host: who proposes drafts, how they join a sequence, and how many are worth verifying."""
