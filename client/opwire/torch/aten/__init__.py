"""PyTorch's ATen operators on the device. Each module here fills the tables of `table`."""

import importlib
import pkgutil

from opwire.torch.aten import dispatcher


def register() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    dispatcher.install()
