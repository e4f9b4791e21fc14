"""The ways to run a kernel on a CPU, and their costs. Nothing here emits code."""
