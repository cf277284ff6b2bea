"""Paged KV: which blocks hold what, the tensors behind them, and moving them through host memory."""
