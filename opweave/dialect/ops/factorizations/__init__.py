"""Factorisations and solves, written in loops of other ops, with derivatives of their own.

`matrices` has the vocabulary, and `methods` picks how an algorithm runs for given sizes.
"""
