"""Aggregation straight from a list of edges, for a graph that is used too briefly to be worth sorting."""
