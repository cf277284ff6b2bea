"""The drafters as they run on a device: draft models, heads that read hidden states, and Spexis's adapter."""
