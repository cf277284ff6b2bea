"""OpenAI's completion and chat formats, for the HTTP server and for batch files."""
