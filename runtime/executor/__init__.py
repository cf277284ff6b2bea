"""Where work runs: in this process, or on ranks that a supervisor watches."""
