"""Sequences, scheduling and verification, and the engine for one device."""
