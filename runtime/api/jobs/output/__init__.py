"""Where a job's rows go, and in which formats."""
