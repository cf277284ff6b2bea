"""Continuous batching: which sequences run in the next forward, and which give up their KV."""
