"""Kernels for NVIDIA GPUs, on CuPy. Only `open_device` imports these modules."""
