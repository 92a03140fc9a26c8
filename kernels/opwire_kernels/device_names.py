"""What a device may be called. Checking a setting against this loads no kernels."""

DEVICE_NAME = r"^(cpu|reference|cuda(:[0-9]{1,3})?)$"
