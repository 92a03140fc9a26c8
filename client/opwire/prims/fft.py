"""Primitives: fft."""
