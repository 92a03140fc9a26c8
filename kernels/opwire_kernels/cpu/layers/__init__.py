"""Layers of networks, other than products and convolutions."""
