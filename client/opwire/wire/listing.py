"""The answer to `GET /v1/contexts`."""

from msgspec import Struct

LABEL_LENGTH = 6


class RunningOperator(Struct):
    """An operator, and for how long it has been running."""

    name: str
    seconds: float


class ContextRow(Struct):
    """`label` is the start of the context's id, as in the log: enough to close it, not to use it.

    With `one_call`, it belongs to a call by name that gave no context, and ends with that call.
    """

    tenant: str
    label: str
    allocated_bytes: int
    buffers: int
    queued_batches: int
    silent_seconds: float
    lease: float
    one_call: bool
    running: list[RunningOperator]


class ContextList(Struct):
    """The open contexts, with the largest first. A tenant sees only its own."""

    contexts: list[ContextRow]
