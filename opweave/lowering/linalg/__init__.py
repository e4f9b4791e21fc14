"""Kernels, and whole programs, as text in upstream dialects. `passes.importing` reads them."""
