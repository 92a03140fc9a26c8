"""Replays PyTorch code as one program: the backend of `torch.compile`.

The code runs once for each signature, on the device's ordinary operators and under autograd, while
opwire records the primitives. So a program has the same steps as an eager run.
"""
