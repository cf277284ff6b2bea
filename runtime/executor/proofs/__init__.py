"""Finds out on the user's own card which kernels and features work there, and which are fastest.

A hung kernel ends only with its process. So `prover.py` has a child do the work, and keeps what it finds in `cache.py`.
"""
