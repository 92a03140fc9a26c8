"""Importing this, as `torch_npu.contrib.transfer_to_npu`, sends a CUDA program to the device."""

from opwire.torch import patches

patches.apply_for_cuda()
