"""Kernels: the code that computes each primitive. They know no vendor and no network."""
