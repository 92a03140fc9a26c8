"""Runs one public function for an HTTP caller, through the same client code as Python callers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import numpy as np

import opwire
from opwire.array_api.reading import operand_of, to_numpy
from opwire.runtime.buffers import Buffer, ReadOnlyBuffer
from opwire.runtime.current import using
from opwire.runtime.transport import Landing
from opwire.wire.calls import dtype_named, layout_from, layout_message
from opwire.wire.errors import LimitError
from opwire.wire.messages import TensorLayout, View
from opwire.wire.pieces import Array
from opwire_service.api.calls.answers import Writer, values_in, write_float
from opwire_service.api.calls.bounds import MAX_VALUES, Budget, bounded_loops
from opwire_service.api.calls.inline_tensors import NON_FINITE, Float, read_tensor
from opwire_service.api.calls.long_json import LongList
from opwire_service.api.calls.spellings import (
    FunctionCall,
    HeldTensor,
    InlineTensor,
    PublishedTensor,
    key_of,
)
from opwire_service.embedded import EmbeddedTransport
from opwire_service.engine.context import Context
from opwire_service.engine.engine import Engine
from opwire_service.engine.tenancy import Tenancy

MAX_CALL_BYTES = 256 * 2**20
_MAX_HANDLES = 100_000


class _MeteredTransport(EmbeddedTransport):
    """What a call reads lands in the server's own memory, and so counts against the quota."""

    def __init__(self, engine: Engine, tenancy: Tenancy, shared: Context, budget: Budget) -> None:
        super().__init__(engine, tenancy, shared)
        self._budget = budget
        self._room = MAX_CALL_BYTES

    def cancel(self) -> None:
        self._session.cancel()

    def download(self, handle: int, size: int) -> AbstractContextManager[Callable[[Landing], None]]:
        self._room -= size
        if self._room < 0:
            raise LimitError(f"the call reads over {MAX_CALL_BYTES} bytes of tensors")
        self._budget.reserve(size)
        return super().download(handle, size)


class Invocation:
    """The tensors of one call. Leaving the `with` block frees all but the results that it keeps."""

    def __init__(
        self, engine: Engine, tenancy: Tenancy, call: FunctionCall, budget: Budget
    ) -> None:
        if not isinstance(call.args, tuple | list | LongList):
            raise ValueError("`args` is not a list; write a single argument as [ARGUMENT]")
        if call.keep and call.context is None:
            raise ValueError("`keep` needs a `context` to keep the results in")
        self._call = call
        self._budget = budget
        self._weights = tenancy.weights
        session = tenancy.new_session() if call.context is None else tenancy.find(call.context)
        self._owner = session.context
        self._made: set[int] = set()
        # The caller's handles and the kept results, which their finalizers would otherwise free.
        self._held: dict[int, Buffer] = {}
        self._viewed: dict[str, opwire.Tensor] = {}
        transport = _MeteredTransport(engine, tenancy, self._owner, budget)
        # A context that only this call has goes whole, so even a write to it need not finish.
        budget.on_cancel = self._owner.close if call.context is None else transport.cancel
        self._client = opwire.Context(transport, self._numbers(), tended=False)
        flag = self._owner.overflow_flag
        if flag is not None and flag in self._owner.registry.buffers:
            self._client.watch_overflow(flag)

    def __enter__(self) -> "Invocation":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.on_cancel = lambda: None
        self._client.close()
        if self._call.context is None:
            self._owner.close()
        self._owner.free(list(self._made))

    def run(self, function: Callable[..., Any], writer: Writer) -> list[Any]:
        """The results as plain data, with an array for each tensor that is not kept."""
        with using(self._client):
            kwargs = {name: self._argument(value) for name, value in self._call.kwargs.items()}
            args = self._argument(self._call.args)
            self._budget.require_wanted()  # the caller may have gone before there was a session
            with bounded_loops():
                result = function(*args, **kwargs)
            tensors: list[opwire.Tensor] = []
            slots: list[tuple[list[Any], int]] = []
            outputs = _document(
                result if isinstance(result, tuple | list) else (result,), tensors, slots
            )
            spelled = self._keep(tensors) if self._call.keep else self._fetch(tensors, writer)
        self._hand_over_state()
        for (holder, position), tensor in zip(slots, spelled, strict=True):
            holder[position] = tensor
        return outputs

    def views(self) -> dict[str, View]:
        """The keyword arguments, which are tensors. They last until the block ends."""
        with using(self._client):
            self._viewed = {key: self._argument(x) for key, x in self._call.kwargs.items()}
            if self._viewed:
                opwire.current_stream().synchronize()
        return {k: View(layout_message(x.layout), operand_of(x)) for k, x in self._viewed.items()}

    def _hand_over_state(self) -> None:
        """Leave with the context what a Python client would remember from call to call."""
        with self._owner.lock:
            buffers = self._owner.registry.buffers
            flag = self._client.overflow_flag
            if flag is not None and self._owner.overflow_flag not in buffers:
                self._owner.overflow_flag = flag
                self._made.discard(flag)
            for handle, held in self._held.items():
                if held.storage_format and held.writable and handle in buffers:
                    buffers[handle].storage_format = held.storage_format

    def _numbers(self) -> Iterator[int]:
        for number in self._owner.own_numbers:
            self._made.add(number)
            if len(self._made) > _MAX_HANDLES:
                raise LimitError(f"the call makes over {_MAX_HANDLES} tensors; split it")
            yield number

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple | LongList):
            self._budget.count(len(value))
            return [self._argument(item) for item in value]
        if isinstance(value, str):
            return NON_FINITE.get(value, value)
        if not isinstance(value, dict):
            return value
        if value.keys() == {"dtype"}:
            return dtype_named(value["dtype"])
        if value.keys() == {"float"}:
            return float(msgspec.convert(value["float"], Float))
        if value.keys() == {"real", "imag"}:
            return complex(self._argument(value["real"]), self._argument(value["imag"]))
        tensor, index = self._tensor(value), value.get("index")
        return tensor if index is None else tensor[key_of(index, self._argument)]

    def _tensor(self, spelling: dict[str, Any]) -> opwire.Tensor:
        if "handle" in spelling:
            return self._borrow(msgspec.convert(spelling, HeldTensor))
        if "published" in spelling:
            return self._look_up(msgspec.convert(spelling, PublishedTensor))
        if "dtype" not in spelling:
            raise ValueError(
                f"an argument has the fields {str(list(spelling)[:4])[:80]}; expected a tensor, "
                'such as {"dtype": "float32", "data": [1, 2]} or {"handle": -1}'
            )
        return opwire.asarray(read_tensor(msgspec.convert(spelling, InlineTensor), self._budget))

    def _look_up(self, wanted: PublishedTensor) -> opwire.Tensor:
        buffer = self._weights.lookup(wanted.published, [wanted.key])[wanted.key]
        handle = self._client.next_number()
        with self._owner.lock:
            self._owner.registry.buffers[handle] = buffer
        return opwire.Tensor(ReadOnlyBuffer(self._client, handle, buffer.layout), buffer.layout, 0)

    def _borrow(self, held: HeldTensor) -> opwire.Tensor:
        registry = self._owner.registry
        if self._call.context is None:
            raise opwire.NotFoundError(f"handle {held.handle} needs the `context` that holds it")
        if held.handle in self._made:
            raise opwire.NotFoundError(f"handle {held.handle} is not known")
        layout = whole = registry.buffer(held.handle).layout
        if (held.dtype, held.shape, held.strides) != (None, None, None):
            shape = whole.shape if held.shape is None else held.shape
            layout = layout_from(TensorLayout(held.dtype or whole.dtype.name, shape, held.strides))
        registry.resolve((held.handle, held.offset), layout)
        if held.handle not in self._held:
            stored = registry.buffer(held.handle)
            kind = Buffer if stored.writable else ReadOnlyBuffer
            self._held[held.handle] = kind(self._client, held.handle, whole)
            self._held[held.handle].storage_format = stored.storage_format
        return opwire.Tensor(self._held[held.handle], layout, held.offset if layout.size else 0)

    def _keep(self, tensors: list[opwire.Tensor]) -> list[dict[str, Any]]:
        """Each result gets a row-major buffer of its own, so that freeing it touches no other."""
        kept: dict[int, opwire.Tensor] = {}
        for x in tensors:
            handle = x.buffer.handle
            owned = handle in self._made and handle not in kept and x.layout is x.buffer.layout
            result = x if owned and x.layout.contiguous and x.buffer.writable else x.copy()
            result.buffer.storage_format = x.buffer.storage_format
            kept[result.buffer.handle] = result
            self._held[result.buffer.handle] = result.buffer
        opwire.current_stream().synchronize()
        self._budget.require_wanted()  # nobody would learn of these handles
        self._made -= kept.keys()
        return [{"handle": n, "dtype": x.dtype.name, "shape": x.shape} for n, x in kept.items()]

    def _fetch(self, tensors: list[opwire.Tensor], writer: Writer) -> list[Array]:
        values = sum(values_in(x.shape, writer.encoding) for x in tensors)
        if (nbytes := sum(x.nbytes for x in tensors)) > MAX_CALL_BYTES:
            raise LimitError(f"the results are over {MAX_CALL_BYTES} bytes; use `keep`")
        if writer.writes_lists and values > MAX_VALUES:
            raise LimitError(f"the results have over {MAX_VALUES} elements; use base64")
        self._budget.reserve(nbytes)
        if not tensors:
            opwire.current_stream().synchronize()
            return []
        return to_numpy(tensors)


def _document(
    values: Sequence[Any], tensors: list[opwire.Tensor], slots: list[tuple[list[Any], int]]
) -> list[Any]:
    """`values` as plain data. Each tensor is noted, with the place where it goes."""
    plain: list[Any] = list(values)
    for position, value in enumerate(values):
        if isinstance(value, opwire.Tensor | np.ndarray):
            tensors.append(opwire.asarray(value))
            slots.append((plain, position))
        elif isinstance(value, list | tuple):
            plain[position] = _document(value, tensors, slots)
        elif isinstance(value, np.dtype):
            plain[position] = {"dtype": value.name}
        elif isinstance(value, complex):
            plain[position] = {"real": write_float(value.real), "imag": write_float(value.imag)}
        elif isinstance(value, float):
            plain[position] = write_float(value)
    return plain
