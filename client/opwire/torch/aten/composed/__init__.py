"""Operators that are written in other ones of PyTorch."""
