"""Tools: what a request offers, how models write calls, and how a conversation shows them."""
