"""Softmax and attention over a sparse matrix."""
