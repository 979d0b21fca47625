"""A layer of experts."""
