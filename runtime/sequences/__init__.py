"""One sample while it is being generated: its tokens, its stop rules and its grammar."""
