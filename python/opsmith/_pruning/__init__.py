"""Pruned weights and models in PyTorch: their forms, layers, propagation and files."""
