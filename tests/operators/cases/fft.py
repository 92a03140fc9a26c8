import numpy as np

import opwire
from opwire import complex64, complex128, float16, float32, float64
from opwire.prims.dtypes import accumulator
from tests.operators.table import OpCase, Raises, Sample, normal

REAL = (float32, float64, float16)
EVERY = (*REAL, complex64, complex128)
ONE_AXIS = [
    Sample(normal(2, 6)),
    Sample(normal(5, 2), n=7, axis=0, norm="ortho"),
    Sample(normal(7), n=4, norm="forward"),
]
MANY_AXES = [
    Sample(normal(2, 3, 4)),
    Sample(normal(4, 2, 3), s=(5, 3), axes=(2, 0), norm="ortho"),
]
BAD_LENGTH = Raises(ValueError, "has 0 points", Sample(normal(4), n=0))
BAD_NORM = Raises(ValueError, "norm is 'unit'", Sample(normal(4, 4), norm="unit"))


def transform(name, samples, errors):
    return OpCase(
        getattr(opwire.fft, name),
        getattr(np.fft, name),
        samples,
        [Sample(normal(0, 3, 4))] if not name.endswith("n") else [],
        errors,
        dtypes=REAL if name.startswith(("rfft", "ihfft")) else EVERY,
        result_dtype=accumulator,
    )


def plain(name, samples, dtypes):
    return OpCase(getattr(opwire.fft, name), getattr(np.fft, name), samples, dtypes=dtypes)


FAMILY = ("fft", "ifft", "rfft", "irfft")
CASES = [
    *(transform(name, ONE_AXIS, [BAD_LENGTH, BAD_NORM]) for name in (*FAMILY, "hfft", "ihfft")),
    *(transform(name + rank, MANY_AXES, [BAD_NORM]) for name in FAMILY for rank in "2n"),
    *(
        plain(name, [Sample(8), Sample(5, d=0.1), Sample(1)], (float64,))
        for name in ("fftfreq", "rfftfreq")
    ),
    *(
        plain(name, [Sample(normal(4, 5)), Sample(normal(3, 5), axes=-1)], EVERY)
        for name in ("fftshift", "ifftshift")
    ),
]
