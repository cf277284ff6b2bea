"""The engine's options, and what follows from them before anything is loaded."""
