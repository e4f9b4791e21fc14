"""CPUs: their features, loading code for them, and threads."""
