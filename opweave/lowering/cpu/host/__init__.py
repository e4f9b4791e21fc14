"""The code around the kernels: a compiled plan, and an object file for C."""
