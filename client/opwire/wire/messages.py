"""The messages of the protocol, which docs/protocol.md describes."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

# Version 2 adds numbered signatures. A server speaks every version up to its own.
PROTOCOL_VERSION = 2
DEFAULT_PORT = 8470
MSGPACK = "application/msgpack"

MAX_MESSAGE_BYTES = 8 * 2**20
MAX_INSTRUCTIONS = 4096
MAX_OPERANDS = 65536
MAX_PROGRAM_INSTRUCTIONS = 65536
MAX_PROGRAM_OPERANDS = 2**18
MAX_PROGRAMS = 16
MAX_SIGNATURE_BYTES = 2**20
# A context's table of numbered signatures holds this many, of this many bytes in all.
MAX_SIGNATURES, MAX_TABLE_BYTES = 16384, 16 * 2**20
MAX_TENSORS = 32768
MAX_STREAMS = 1024
MAX_UNFINISHED_BATCHES = 256
# The most tensor bytes that one reply carries. Larger reads are downloads.
MAX_INLINE_BYTES = 2**20

# Clients number handles and streams from 0 up; a server numbers its own from -1 down.
Number: TypeAlias = Annotated[int, Meta(gt=-(2**53), lt=2**53)]
Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**53)]
Numbers: TypeAlias = Annotated[list[int], Meta(max_length=MAX_TENSORS)]
# A buffer's handle or a constant's bytes, alone or with an offset in elements.
Operand: TypeAlias = int | bytes | tuple[int | bytes, int]
Digest: TypeAlias = Annotated[bytes, Meta(min_length=32, max_length=32)]
Wait: TypeAlias = Literal["none", "stream", "context"]


class Message(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Base of what a client sends. A misspelt field is an error, not a silent default."""


class TensorLayout(Message):
    """How to read a buffer. Strides count elements, and are row-major if left out."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


class Signature(Message):
    """A call without its operands. `order` lists the first output's axes, outermost first."""

    op: str
    inputs: list[TensorLayout]
    attrs: dict[str, Any] = {}
    order: tuple[int, ...] | None = None


class Instruction(Message, array_like=True):
    """[signature, inputs, new handles for the outputs, a number that its error will carry].

    With a null signature, it replays the program whose handle is its first input.
    """

    # Left encoded, because the bytes are the key under which the checked call is cached.
    signature: Raw
    inputs: list[Operand]
    outputs: list[Number]
    site: Number = 0


# In msgpack and in JSON.
NULL_SIGNATURES = (Raw(b"\xc0"), Raw(b"null"))


class NumberedCall(Message, array_like=True):
    """An instruction that gives its signature's position in the context's table, or null."""

    signature: Count | None
    inputs: list[Operand]
    outputs: list[Number]
    site: Number = 0


class Slot(Message, array_like=True):
    """[handle, size]: a buffer that a program is given, and how many of its bytes it may use."""

    handle: Number
    size: Count


class Definition(Message):
    """A program. Each instruction has a position in `signatures` in place of its signature.

    The handles in `captured` are the context's. All its others have meaning only inside it.
    """

    handle: Number
    signatures: Annotated[list[Raw], Meta(max_length=MAX_PROGRAM_INSTRUCTIONS)] = []
    instructions: Annotated[
        list[tuple[Count, list[Operand], list[Number], Number]],
        Meta(max_length=MAX_PROGRAM_INSTRUCTIONS),
    ] = []
    captured: list[Slot] = []
    arguments: list[Slot] = []
    results: Numbers = []


class Upload(Message):
    """Reserve `size` bytes under a new handle, to be filled by PUT."""

    handle: Number
    size: Count


class Read(Message):
    """Return a view's bytes in the reply, or hold them for GET under the handle `download`."""

    layout: TensorLayout
    source: Operand
    download: Number | None = None


class Batch(Message):
    """Work for one stream. Its uploads, programs, instructions and reads run in that order."""

    number: Count
    stream: Number = 0
    uploads: Annotated[list[Upload], Meta(max_length=MAX_INSTRUCTIONS)] = []
    instructions: Annotated[list[Instruction], Meta(max_length=MAX_INSTRUCTIONS)] = []
    reads: Annotated[list[Read], Meta(max_length=MAX_TENSORS)] = []
    free: Numbers = []
    after: Numbers = []
    wait: Wait = "none"
    acknowledge: Numbers = []
    # Whether the reply should carry each step's timing.
    profile: bool = False
    # A buffer whose first float32 is set to 1 if an operator makes inf or NaN from finite inputs.
    overflow_flag: int | None = None
    # Whether a GPU may round the operands of float32 products to TensorFloat-32.
    tf32: bool = False
    programs: Annotated[list[Definition], Meta(max_length=MAX_PROGRAMS)] = []
    # [position, digest] for instructions whose last operand is a constant that may be kept.
    keep: Annotated[list[tuple[Count, Digest]], Meta(max_length=MAX_INSTRUCTIONS)] = []
    # Positions of instructions whose last operand is the digest of a copy, and stands for it.
    recall: Annotated[list[Count], Meta(max_length=MAX_INSTRUCTIONS)] = []
    # In place of `instructions`. First, `signatures` replace the table from `first_signature` on.
    calls: Annotated[list[NumberedCall], Meta(max_length=MAX_INSTRUCTIONS)] = []
    signatures: Annotated[list[Raw], Meta(max_length=MAX_INSTRUCTIONS)] = []
    first_signature: Count = 0

    @property
    def work(self) -> list[NumberedCall] | list[Instruction]:
        """Its instructions, in whichever form it has them."""
        return self.calls or self.instructions


class Failure(Struct, omit_defaults=True, frozen=True):
    """An error: its code, its text, and the site of the instruction that failed, if one did."""

    code: str
    message: str
    site: int = 0


class ErrorBody(Struct):
    """The body of every refusal."""

    error: Failure


class Timing(Struct, array_like=True):
    """[op, start, seconds, site] of one step, on the clock of `finished_at`."""

    op: str
    start: float
    seconds: float
    site: int


class Reply(Struct, omit_defaults=True):
    """The outcome of a batch. `failed` says that its stream holds an error for the next wait."""

    number: int
    finished_at: float = 0.0
    data: list[bytes] = []
    error: Failure | None = None
    failed: bool = False
    refused: bool = False
    timings: list[Timing] = []
    # How long its steps ran.
    seconds: float = 0.0


class Replies(Struct):
    """Every finished batch that has not been acknowledged."""

    replies: list[Reply]


class OpenContext(Message):
    """A request for a context."""

    protocol: int | None = None
    lease: Annotated[float, Meta(ge=1)] | None = None


class ContextInfo(Struct):
    """A new context. It ends if `lease` seconds pass with no request."""

    id: str
    protocol: int
    device: str
    lease: float
    primitives: frozenset[str]
    # The name under which a client on the server's host may ask for shared memory.
    ring: str = ""
    # As `KeptList.prefixes`, or None if the server keeps no uploads.
    kept: bytes | None = None


class KeptList(Struct):
    """The first 8 bytes of the digest of each copy that is kept for the tenant, end to end."""

    prefixes: bytes


class Silence(Struct):
    """How long ago the last byte of one of a context's batches arrived."""

    seconds: float


class UploadState(Struct):
    """How many bytes of an upload have arrived."""

    received: int
    size: int


class MemoryStats(Struct):
    """A context's own `allocated_bytes`, `peak_bytes` and `buffers`, then its tenant's figures."""

    allocated_bytes: int
    peak_bytes: int
    buffers: int
    tenant_allocated_bytes: int
    tenant_peak_bytes: int
    free_bytes: int
    limit_bytes: int


class Status(Struct):
    """What a server is and how busy. A tenant sees only its own share."""

    version: str
    protocol: int
    tenant: str
    device: str
    instruction_set: str
    threads: int
    contexts: int
    queued_batches: int
    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    limit_bytes: int
    uptime_seconds: float


class View(Message):
    """A tensor of a context."""

    layout: TensorLayout
    source: Operand


class Publish(Message):
    """Store tensors under a name, in place of any that had it."""

    name: str
    tensors: Annotated[dict[str, View], Meta(max_length=MAX_TENSORS)]


class Published(Struct):
    """What is stored under a name."""

    name: str
    tensors: int
    nbytes: int


class PublishedList(Struct):
    published: list[Published]


class Lookup(Message):
    """Give published tensors, all or those with `keys`, the handles from `first_handle` on."""

    name: str
    first_handle: Count
    keys: list[str] | None = None


class Found(Struct):
    """The tensors of a lookup, in the order of their handles."""

    tensors: dict[str, TensorLayout]


class Share(Message):
    """Give other contexts of the tenant the present bytes of the buffer `source`, as `handle`."""

    source: Number
    contexts: Annotated[list[str], Meta(max_length=1024)]
    handle: Count


class FunctionInfo(Struct):
    name: str
    signature: str
    summary: str


class FunctionList(Struct):
    """The functions that `POST /v1/ops/{name}` calls."""

    ops: list[FunctionInfo]
    # The primitives that a server with a GPU runs on its CPU.
    on_cpu: list[str] = []


encode = msgspec.msgpack.Encoder().encode
