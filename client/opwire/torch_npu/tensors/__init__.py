"""Operators that copy, pick, pack and label elements."""
