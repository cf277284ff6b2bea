"""Emulated cards: the real driver, processes and messages, in real time, over a device that only keeps a clock."""
