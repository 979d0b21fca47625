"""Products over ragged groups, as in a mixture of experts."""
