"""Operators for detection, and convolutions."""
