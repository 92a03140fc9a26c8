"""Named ranges, which show in a profiler's trace. They are the client's, whatever the stream."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator
from itertools import count
from typing import Any, Self

from torch.autograd.profiler import record_function

_numbers = count(1)
_open: dict[int, Any] = {}


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.by_domain: defaultdict[str, list[int]] = defaultdict(list)


_pushed = _Pushed()


class mstx(ContextDecorator):  # noqa: N801
    """A range round a `with` block or a function."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message, self.domain = message, domain

    def __enter__(self) -> Self:
        self.range_push(self.message, domain=self.domain)
        return self

    def __exit__(self, *_: object) -> None:
        self.range_pop(self.domain)

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        scope: Any = record_function(message)
        _open[number := next(_numbers)] = scope.__enter__()
        return number

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if scope := _open.pop(range_id, None):
            scope.__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Returns the range's depth, from 0."""
        (stack := _pushed.by_domain[domain]).append(mstx.range_start(message))
        return len(stack) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Returns the depth of the range that it ends, or -1 if there is none."""
        if not (stack := _pushed.by_domain[domain]):
            return -1
        mstx.range_end(stack.pop())
        return len(stack)

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Callable[..., Any]:
        return mstx(message, stream, domain)
