"""Speculative decoding on the host, for every engine. `tests/reference_round.py` is one round with none of the parts.

proposers.py    who makes drafts
speculator.py   how drafts join a sequence's tail, and how they are verified
acceptance.py   how likely each draft is to be accepted
guesses.py      which outcomes of a round to draft ahead for
depth.py        how many drafts are worth their time
"""
