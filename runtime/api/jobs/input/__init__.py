"""The readers of a job's input, each of which gives records."""
