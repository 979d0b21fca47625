"""Opsmith inside PyTorch: registered operators, gradients, the compiler backend and `use`."""

# Importing PyTorch ends by registering the operators, which must find no module of this package half made.
import torch  # noqa: F401
