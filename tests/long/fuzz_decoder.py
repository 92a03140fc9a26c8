"""Coverage-guided fuzzing of a batch's way from bytes to steps. Needs `pip install atheris`.

python -m tests.long.fuzz_decoder -max_total_time=180
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["opwire", "opwire_service", "opwire_kernels"]):
    import opwire
    from opwire.prims import dtypes
    from opwire.prims.layout import dense
    from opwire.wire.messages import Batch
    from opwire_service.api.calls.bounds import decoded_bytes
    from opwire_service.api.codec import decode
    from opwire_service.engine.engine import Engine
    from opwire_service.engine.planning.admission import admit
    from opwire_service.engine.planning.signatures import SignatureTable
    from opwire_service.engine.settings import EngineSettings

TENANCY = Engine(EngineSettings()).tenancy()


def admit_or_refuse(data):
    with suppress(opwire.OpwireError):
        msgpack = not data.startswith(b"{")
        decoded_bytes(bytearray(data.ljust(5000)), msgpack=msgpack)
        context = TENANCY.new_session().context
        registry = context.registry
        registry.create(1, dense(dtypes.uint8, (4096,)))
        batch = decode(data, Batch, msgpack=msgpack)
        signatures = SignatureTable().signatures_of(batch)
        admit(batch, signatures, registry, TENANCY.plans, [], None, context.programs_of(batch))


def seeds():
    image = {"dtype": "float32", "shape": [2, 2, 4, 4], "strides": [32, 16, 4, 1]}
    windows = {"stride": [1, 1], "padding": [[1, 1], [0, 0]], "dilation": [1, 1]}
    for op, operands, outputs, attrs in [
        ("add", 2, [2], {}),
        ("matmul", 2, [2], {}),
        ("copy_into", 2, [], {}),
        ("cast", 1, [2], {"dtype": "int8"}),
        ("reduce_sum", 1, [2], {"axes": [0, 2]}),
        ("softmax", 1, [2], {"axis": 1, "log": False}),
        ("conv", 2, [2], {**windows, "groups": 1}),
        ("max_pool", 1, [2], {**windows, "window": [2, 2]}),
        ("svd", 1, [2], {"mode": "values"}),
    ]:
        signature = {"op": op, "inputs": [image] * operands, "attrs": attrs}
        program = {
            "handle": 7,
            "signatures": [signature],
            "captured": [[1, 4096]],
            "arguments": [[3, 256]],
            "instructions": [[0, [[1, 2], 3][:operands], outputs, 0]],
            "results": outputs,
        }
        replay = [None, [7, bytes(256)], [8] * len(outputs)]
        batch = {
            "number": 0,
            "uploads": [{"handle": 9, "size": 64}],
            "programs": [program],
            "instructions": [[signature, [[1, 2], bytes(256)][:operands], outputs], replay],
            "reads": [{"layout": image, "source": 1, "download": 5}],
            "free": [2],
        }
        yield from (msgspec.json.encode(batch), msgspec.msgpack.encode(batch))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], admit_or_refuse)
        atheris.Fuzz()
