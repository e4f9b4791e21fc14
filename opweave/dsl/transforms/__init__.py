"""`grad`, `vmap` and the other functions of functions."""
