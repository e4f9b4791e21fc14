"""Elementary functions as arithmetic, the same on every back end."""
