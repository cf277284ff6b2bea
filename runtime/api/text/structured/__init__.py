"""Turns what a request asks of its output into the engine's constraints, through llguidance."""
