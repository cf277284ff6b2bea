"""Spexis: one model over several processes, its pipeline filled by self-speculation."""
