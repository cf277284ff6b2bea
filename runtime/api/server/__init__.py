"""Serving callers outside Python: the HTTP server and the Python half of the C interface."""
