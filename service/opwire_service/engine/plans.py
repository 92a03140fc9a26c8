"""Checks each distinct signature once, and keeps the kernel's plan for it."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from opwire import prims
from opwire.wire.calls import Call
from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import Signature
from opwire_kernels.devices import Device
from opwire_kernels.table import Plan, plan_call

# Work this small finishes sooner than it could be handed to a worker.
SMALL_BYTES = 64 * 1024
_LONGEST_CACHED = 4096


class Planned(NamedTuple):
    call: Call
    # None for `copy_into`, which the engine carries out itself.
    plan: Plan | None
    small: bool


class Plans:
    """The planned calls of one device, keyed by their encoded signatures."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.for_msgpack = self._cache(msgspec.msgpack.Decoder(Signature).decode)
        self.for_json = self._cache(msgspec.json.Decoder(Signature).decode)

    def _cache(self, decode: Callable[[bytes], Signature]) -> Callable[[bytes], Planned]:
        def plan(encoded: bytes) -> Planned:
            try:
                signature = decode(encoded)
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(f"malformed signature: {error}") from None
            return self._plan(signature)

        cached = lru_cache(maxsize=8192)(plan)
        return lambda encoded: (cached if len(encoded) <= _LONGEST_CACHED else plan)(encoded)

    def _plan(self, signature: Signature) -> Planned:
        try:
            call = Call.from_signature(signature)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequestError(f"{signature.op}: {error}") from None
        touched = sum(layout.nbytes for layout in (*call.inputs, *call.outputs))
        if call.primitive is prims.copy_into:
            return Planned(call, None, touched <= SMALL_BYTES)
        plan = plan_call(
            call.primitive, call.inputs, call.outputs, call.attrs, use_tuned=self._device.use_tuned
        )
        return Planned(call, plan, touched + plan.temporaries + plan.scratch <= SMALL_BYTES)
