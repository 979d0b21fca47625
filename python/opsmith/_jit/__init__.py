"""Compiling and loading users' operators."""
