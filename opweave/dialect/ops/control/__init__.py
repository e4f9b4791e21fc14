"""Branches, loops, subgraphs and calls back into Python."""
