"""Weights in block formats."""
