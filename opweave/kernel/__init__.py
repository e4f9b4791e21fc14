"""The loop-level IR: kernels made of stages, their checker, and their meaning in plain loops."""
