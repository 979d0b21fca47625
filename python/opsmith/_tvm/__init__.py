"""Opsmith inside TVM: finding what to offload, and running it."""
