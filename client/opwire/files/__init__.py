"""Loading and saving tensors."""

__all__: list[str] = []
