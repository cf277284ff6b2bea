"""Gives a running engine new weights."""
