"""Loading and saving tensors, on the client's disk."""

from opwire.files.access import load, save

__all__ = ["load", "save"]
