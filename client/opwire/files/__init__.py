"""Tensors on disk: the client's, with `load` and `save`, or the server's, with `publish`."""

from opwire.files.access import load, save
from opwire.files.published import list_published, lookup, publish, unpublish

__all__ = ["list_published", "load", "lookup", "publish", "save", "unpublish"]
