"""Finds a checkpoint, describes it as a `ModelConfig`, and reads its weights."""
