"""A tensor over 4 GiB goes up and comes back: `python -m tests.long.huge_tensor`. Needs 14 GiB."""

import numpy as np

import opwire
from opwire_service.process import local_server
from tests.helpers import memory_of

if __name__ == "__main__":
    array = np.arange(2**29 + 2**24 + 1, dtype=np.int64)
    with local_server("--memory-limit=5GiB") as server, opwire.connect(server.url, server.token):
        before = memory_of(server.process)
        x = opwire.asarray(array)
        assert x[-1].item() == array[-1]
        assert np.array_equal(x.numpy(), array)
        extra = (memory_of(server.process, "VmHWM") - before) / array.nbytes - 1
    print(f"{array.nbytes / 2**30:.3f} GiB came back intact, with {extra:.2%} extra on the server")
    assert extra < 0.1
