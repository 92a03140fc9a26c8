"""PyTorch's ATen operators on the device. Each module here fills the tables of `table`."""

import importlib
import pkgutil

from opwire.torch.aten import dispatcher


def register() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    dispatcher.install()
