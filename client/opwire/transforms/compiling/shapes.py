"""Running code for the shapes and dtypes of its results alone."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from opwire.array_api.recording import recording_to
from opwire.transforms.compiling.recorder import GraphRecorder


@contextmanager
def without_values() -> Iterator[None]:
    """Calls in the block are checked, and then dropped. Their results have only layouts."""
    with closing(GraphRecorder()) as recorder, recording_to(recorder):
        yield
