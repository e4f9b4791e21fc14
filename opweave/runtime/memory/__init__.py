"""Arrays, buffers and the store of weights."""
