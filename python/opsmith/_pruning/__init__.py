"""Propagation of pruning over a traced PyTorch model."""
