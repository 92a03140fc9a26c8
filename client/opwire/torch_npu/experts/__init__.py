"""Choosing experts, and moving tokens to them and back."""
