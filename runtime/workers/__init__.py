"""Starting, watching and talking to processes."""
