"""What each release stored and exposed. `record.py` writes a folder here; nothing edits one afterwards."""
