"""Passes that make a program report on itself."""
