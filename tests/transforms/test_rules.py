"""Every case of the operator table under jvp, vjp and vmap, and every primitive's rules."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import opwire
from opwire import bfloat16, complex64, complex128, float32, float64
from opwire.array_api import dispatch
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES
from opwire.transforms.batching import BATCH_RULES
from opwire.transforms.forward import JVP_RULES
from tests.operators.table import all_cases, call, convert, leaves
from tests.transforms.checks import check_derivatives, check_jet, check_vmap

CASES = [case for case in all_cases() if case.samples]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def wide_dtypes(case):
    kinds = ((float64, dtypes.FLOATING), (complex128, dtypes.COMPLEX))
    return [dtype for dtype, kind in kinds if not kind.isdisjoint(case.dtypes)]


DIFFERENTIABLE = [case for case in CASES if wide_dtypes(case) and not case.no_grad]


def as_function(case, sample, dtype, chosen=lambda array: True):
    """The call as a function of the sample's chosen arrays, and those arrays."""
    arguments, arrays = sample.arrays(dtype), []
    convert(arguments, np.ndarray, arrays.append)

    def function(*tensors):
        supply = iter(tensors)
        # Copies, since some functions write to their arguments.
        args, kwargs = convert(
            arguments,
            np.ndarray,
            lambda x: opwire.asarray(next(supply) if chosen(x) else x, copy=True),
        )
        return [x for x in leaves(case.function(*args, **kwargs)) if isinstance(x, opwire.Tensor)]

    return function, [array for array in arrays if chosen(array)]


def for_samples(case, tested, check, **options):
    for dtype in tested:
        for number, sample in enumerate(case.samples):
            function, arrays = as_function(case, sample, dtype, **options)
            try:
                if arrays:
                    check(function, arrays)
            except Exception as error:
                error.add_note(f"{case.id}, {dtype}, sample {number}")
                raise


def has_empty_input(case, sample):
    return any(not x.size for x in as_function(case, sample, case.dtypes[0])[1])


def is_wide(array):
    return array.dtype in (float64, complex128)


@each(DIFFERENTIABLE)
def test_derivatives_match_finite_differences(embedded, case):
    for_samples(case, wide_dtypes(case), check_derivatives, chosen=is_wide)


@each(DIFFERENTIABLE)
def test_jet_matches_repeated_jvp(embedded, case):
    first = replace(case, samples=case.samples[:2])  # the oracle's work is exponential
    for_samples(first, wide_dtypes(case)[:1], check_jet, chosen=is_wide)


@each(DIFFERENTIABLE)
def test_derivatives_keep_narrow_dtypes_and_take_empty_inputs(embedded, case):
    def check(function, arrays):
        try:
            outputs, tangents = opwire.jvp(function, arrays, arrays)
        except TypeError as error:
            # An edge may ask for a form that is refused by design, such as a full svd.
            if "has no derivative" in str(error) and not all(x.size for x in arrays):
                return
            raise
        cotangents = opwire.vjp(function, *arrays)[1](outputs)
        found = [x.numpy() for x in (*tangents, *cotangents)]
        assert [(x.dtype, x.shape) for x in found] == [
            (x.dtype, x.shape) for x in (*outputs, *arrays)
        ]

    narrow = [dtype for dtype in (float32, bfloat16, complex64) if dtype in case.dtypes]
    # The other edges may be points with no derivative, such as a singular matrix.
    empty = [edge for edge in case.edges if has_empty_input(case, edge)]
    wider = replace(case, samples=[*case.samples, *empty])
    for_samples(wider, narrow, check, chosen=lambda array: array.dtype in dtypes.INEXACT)


@each([case for case in CASES if not case.no_vmap])
def test_vmap_matches_a_loop(embedded, case):
    def check(function, arrays):
        check_vmap(function, arrays, case.looser[0])

    listed = [dtype for dtype in wide_dtypes(case) if dtype in case.dtypes]
    for_samples(case, listed or case.dtypes[:1], check)


def test_every_primitive_has_a_batch_rule():
    assert {name for name, p in PRIMITIVES.items() if p not in BATCH_RULES} == set()


def test_every_floating_point_primitive_has_a_jvp_rule(embedded, monkeypatch):
    """A primitive needs none only if the table calls it, and never from floats to floats."""
    prepare, called, floating = dispatch.prepare, set(), set()

    def noting(primitive, *inputs, **attrs):
        prepared = prepare(primitive, *inputs, **attrs)
        called.add(primitive)
        if all(any(x.dtype in dtypes.INEXACT for x in side) for side in (inputs, prepared.outputs)):
            floating.add(primitive)
        return prepared

    monkeypatch.setattr(dispatch, "prepare", noting)
    for case in CASES:
        for sample, dtype in product(case.samples, case.dtypes):
            call(case, sample, dtype)
    covered = JVP_RULES.keys() | (called - floating)
    assert {name for name, p in PRIMITIVES.items() if p not in covered} == set()
