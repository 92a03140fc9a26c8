"""The vendor's convenience wrappers."""

from opwire.torch_npu.contrib import function as function
