"""Ops whose positions come from data, and buffers."""
