"""The built-in operators. Each family's folder holds its declarations, its kernels and its Python."""
