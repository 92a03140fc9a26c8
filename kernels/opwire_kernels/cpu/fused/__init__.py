"""Elementwise calls and reductions, alone or fused."""
