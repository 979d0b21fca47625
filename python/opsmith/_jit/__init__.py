"""Compiles and loads users' operators."""
