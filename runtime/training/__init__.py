"""Distils the adapter and the length predictor from a frozen model."""
