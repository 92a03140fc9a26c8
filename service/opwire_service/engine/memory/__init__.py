"""Blocks, the buffers that hold them, and the limits that they count against."""
