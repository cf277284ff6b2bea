"""Batch jobs: input rows, output that survives a kill, and the loop between them."""
