"""MAX's `Graph`, `InferenceSession` and their types."""
