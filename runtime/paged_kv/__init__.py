"""The paged KV cache: which sequence holds which blocks, and how they are copied through host memory."""
