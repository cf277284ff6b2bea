"""Profiles, cost models, and choosing a deployment."""
