"""Ops across devices and processes."""
