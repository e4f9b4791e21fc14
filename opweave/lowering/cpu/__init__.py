"""The CPU back end: kernels and host plans as `scf` and `vector` code, then machine code."""
