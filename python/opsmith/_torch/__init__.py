"""Opsmith inside PyTorch: registered operators, gradients, the compiler backend and `use`."""

# First, because its import ends by importing `handover` and `library`, which must then find no module of this
# package half made. For the same reason those two reach specs only from inside functions.
import torch  # noqa: F401
