"""Ops that follow ggml where neither MAX nor PyTorch has such an op."""
