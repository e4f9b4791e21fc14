"""The ways to run a kernel on a GPU, and their costs. Nothing here emits code."""
