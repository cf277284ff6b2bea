"""Starting, watching and talking to processes. Nothing here knows of models."""
