"""`torch.Stream` and `torch.Event` on the device. PyTorch's own would need a device in C++."""

from typing import Any

import torch

from opwire.runtime import streams
from opwire.torch import npu
from opwire.torch.device import NAME
from opwire.torch.npu.devices import context_of
from opwire.torch.placement import require_index

_PlainStream: Any = torch.Stream
_PlainEvent: Any = torch.Event


class _DeviceStream(npu.Stream, _PlainStream):  # type: ignore[misc]
    def __init__(self, device: Any = None, *_: Any, **options: Any) -> None:
        named = options.get("device_index", device)
        self._stream = streams.Stream(context_of(named), number=options.get("stream_id"))


class _DeviceEvent(npu.Event, _PlainEvent):  # type: ignore[misc]
    def __init__(self, *_: Any, interprocess: bool = False, **__: Any) -> None:
        super().__init__(interprocess=interprocess)


def _by_device(plain: Any, on_device: Any) -> type:
    """A class to stand for `plain`, which makes an `on_device` when it is given this device."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            made = plain(*args, **kwargs)
            if made.device.type != NAME:
                return made
            require_index(made.device)
            return on_device(*args, **kwargs)

        def __instancecheck__(cls, x: object) -> bool:
            return cls.__subclasscheck__(type(x))

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, plain) if cls is stand_in else super().__subclasscheck__(kind)

    stand_in = Meta(plain.__name__, (plain,), {"__module__": "torch", "__doc__": plain.__doc__})
    return stand_in


Stream = _by_device(_PlainStream, _DeviceStream)
Event = _by_device(_PlainEvent, _DeviceEvent)
