"""The transform behind `vmap`."""
