"""Attention, and softmax over a sparse matrix."""
