"""The library that all programs share, generated like the rest."""
