"""Ops that make tensors, or move elements without computing any."""
