"""What callers see: prompts in, text out, on any engine."""
