"""Activations, norms, losses and other layers."""
