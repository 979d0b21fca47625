"""Products of a sparse matrix with dense ones."""
