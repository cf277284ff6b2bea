"""From what a request asks of its output to the engine's constraints, through llguidance."""
