"""Ops that follow PyTorch where MAX has no such op."""
