"""Convolution, its gradients and its relatives."""
