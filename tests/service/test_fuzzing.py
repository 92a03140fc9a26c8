"""Odd input of every kind gets a typed error. FUZZ_ROUNDS multiplies the number of cases."""

import inspect
import os
import random
import typing
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import islice

import msgspec
import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

import opwire
from opwire.array_api.catalog import served_functions
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES
from opwire.prims.layout import dense, strided
from opwire.wire.calls import Call
from opwire.wire.messages import (
    MSGPACK,
    NULL_SIGNATURES,
    Batch,
    Definition,
    Instruction,
    Slot,
    encode,
)
from opwire_kernels import reference  # noqa: F401  (fills the table)
from opwire_kernels.table import is_served
from opwire_service.process import local_server
from tests.helpers import http_client
from tests.operators.table import all_cases, convert, leaves

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))


@pytest.fixture(scope="module")
def http(private_environment):
    """A server with limits so low that whatever it accepts is quick."""
    flags = ("--memory-limit=64MiB", "--work-limit=1e9")
    with local_server(*flags) as server, http_client(server, timeout=30) as client:
        yield client


def assert_typed(response, sent):
    assert response.status_code < 500, sent
    assert '"internal"' not in response.text, sent
    assert "more memory than the server has" not in response.text, f"{sent} escaped the quota"
    if not response.is_success:
        assert response.json()["error"].keys() == {"code", "message"}


@pytest.fixture
def context_id(http):
    """A context whose handle 1 holds 4096 zero bytes."""
    opened = http.post("/v1/contexts").json()["id"]
    batch = {"number": 0, "uploads": [{"handle": 1, "size": 4096}]}
    http.post(f"/v1/contexts/{opened}/batches", json=batch)
    assert http.put(f"/v1/contexts/{opened}/uploads/1", content=bytes(4096)).is_success
    yield opened
    http.delete(f"/v1/contexts/{opened}")


def test_requests_made_from_the_openapi_document(http, context_id):
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())

    @settings(max_examples=6 * ROUNDS)
    @given(data=st.data())
    def check(operation, data):
        mode = data.draw(st.sampled_from(schemathesis.GenerationMode))
        case = data.draw(operation.as_strategy(generation_mode=mode))
        # Closing the context would leave the other routes nothing to work on.
        if "{context}" in operation.path and operation.method.lower() != "delete":
            case.path_parameters = {**case.path_parameters, "context": context_id}
        # No read will come for a made-up download, so its whole timeout would pass.
        if isinstance(case.query, dict) and "downloads" in operation.path:
            case.query.pop("timeout", None)
        response = case.call(base_url=str(http.base_url), headers=dict(http.headers))
        case.validate_response(response, checks=[not_a_server_error])

    for result in schema.get_all_operations():
        check(result.ok())


def zeros(dtype, *shape):
    """A view that takes no memory, however large it is."""
    return {"handle": 1, "dtype": dtype, "shape": shape, "strides": [0] * len(shape)}


TENSORS = [
    {"dtype": "float32", "shape": [2, 2], "data": [1, "nan", "-inf", 0]},
    {"dtype": "int64", "shape": [2], "data": [-(2**63), 2**40]},
    *(zeros("float32", *[2] * rank) for rank in range(6)),
    *(zeros(dtype, 2, 2) for dtype in ("bool", "uint8", "int32", "bfloat16", "complex64")),
    *(zeros("float32", *shape) for shape in [(0,), (2, 0), (0, 2, 2, 2), (2, 2, 0, 2), (3, 4)]),
    *(zeros("float32", *shape) for shape in [(2**40,), (2**20, 2**20), (1, 1, 2**20, 2**20)]),
    zeros("int64", 2**33),
]
NUMBERS = [0, 1, 1, 2, -1, 33, 2**31, 2**40, 2**63, -(2**63), 0.5, 1e300, "nan", "-inf", True]
OTHERS = [None, "", "x", [], [[]], [0], [1, 1], [2, 2], [2**40, -1], [None], {"dtype": "int8"}]


def odd_argument(rng, parameter):
    annotation = str(parameter.annotation)
    if rng.random() < 0.15:
        return rng.choice(TENSORS + NUMBERS + OTHERS)
    if "Tensor" in annotation:
        return rng.choices(TENSORS, k=2) if "Sequence[" in annotation else rng.choice(TENSORS)
    return rng.choice(NUMBERS if "int" in annotation or "float" in annotation else OTHERS)


def odd_call(rng, function):
    args, kwargs = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            if parameter.kind is not parameter.POSITIONAL_ONLY and rng.random() < 0.3:
                kwargs[name] = odd_argument(rng, parameter)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = odd_argument(rng, parameter)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            args.append(odd_argument(rng, parameter))
    return {"args": args, "kwargs": kwargs}


def spelled(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape, "base64": value.tobytes()}
    return {"dtype": value.name} if isinstance(value, np.dtype) else None


def spoiled_call(rng, case):
    """A call from the operator table with one thing wrong, which gets further than chance does."""
    args, kwargs = rng.choice(case.samples).arrays(np.dtype(case.dtypes[0]))
    call = {"args": list(args), "kwargs": kwargs}
    call = msgspec.json.decode(msgspec.json.encode(call, enc_hook=spelled))
    if not (places := list(places_in(call["args"])) + list(places_in(call["kwargs"]))):
        return call
    holder, key = rng.choice(places)
    if isinstance(old := holder[key], dict) and "shape" in old and rng.random() < 0.8:
        shape = [rng.choice([extent] * 4 + [0, 1, 2**15]) for extent in old["shape"]]
        holder[key] = zeros(old["dtype"], *shape)
    else:
        is_number = isinstance(old, int | float) and rng.random() < 0.8
        holder[key] = rng.choice(NUMBERS if is_number else TENSORS + OTHERS)
    return call


def places_in(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, list):
            yield from places_in(value)


@cache
def cases_by_name():
    return {case.name: case for case in all_cases() if case.samples}


@pytest.mark.parametrize("name", sorted(served_functions()))
def test_a_function_with_odd_arguments(http, context_id, name):
    rng, case = random.Random(name), cases_by_name().get(name)
    for number in range(3 * ROUNDS):
        call = (
            spoiled_call(rng, case)
            if case and number % 3
            else odd_call(rng, served_functions()[name])
        )
        response = http.post(f"/v1/ops/{name}", json={**call, "context": context_id})
        assert_typed(response, call)


def odd_attribute(rng, kind, length):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return rng.choice(parts)
    if origin is tuple:
        parts = parts[:1] * length if parts[-1] is ... else parts
        return tuple(odd_attribute(rng, part, length) for part in parts)
    choices = {
        bool: [False, True],
        int: [0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 3, -1, 2**31, 2**62],
        float: [0.0, 1.0, 1e-5, -1.0, 1e300, float("inf"), float("nan")],
        str: ["tanh", "lstm", "gru", ""],
    }
    return rng.choice(choices.get(kind, list(dtypes.BY_NAME.values())))


@pytest.fixture(scope="module")
def real_calls(private_environment):
    """By primitive, the calls that the operator table and its derivatives make."""
    calls = defaultdict(list)
    with opwire.connect("embedded") as context:
        for case in cases_by_name().values():
            args, kwargs = case.samples[0].arrays(np.dtype(case.dtypes[0]))
            args, kwargs = convert((args, kwargs), np.ndarray, opwire.asarray)

            def function(*first, case=case, args=args, kwargs=kwargs):
                return leaves(case.function(*first, *args[1:], **kwargs))[0]

            with suppress(Exception):  # many have no derivative in their first argument
                result = function(*args[:1])
                opwire.jvp(function, args[:1], args[:1])
                opwire.vjp(function, args[0])[1](result)
        context.memory_stats()
        for planned in list(context.transport._tenancy.plans.values()):
            calls[planned.call.primitive].append(planned.call)
    return calls


def in_4096_bytes(dtype, shape):
    layout = dense(dtype, shape)
    return layout if layout.nbytes <= 4096 else strided(dtype, shape, (0,) * len(shape))


def invented_operands(rng, count, rank):
    extents = rng.choice([[1], [2], [0, 1], [1, 2], [4, 5], [1, 2**20]])
    dtype = rng.choice([dtypes.float32, rng.choice(list(dtypes.BY_NAME.values()))])
    for _ in range(count):
        shape = tuple(rng.choices(extents, k=rng.choice([rank, rank, rng.randrange(5)])))
        yield in_4096_bytes(rng.choice([dtype] * 6 + [dtypes.int64]), shape)


def resized_operands(rng, layouts):
    """Every extent of one value takes another, so that the shapes still tend to agree."""
    old = rng.choice([extent for x in layouts for extent in x.shape] or [0])
    new = rng.choice([old, old, 0, 1, 2**15])
    for x in layouts:
        yield in_4096_bytes(x.dtype, tuple(new if extent == old else extent for extent in x.shape))


def accepted_calls(rng, primitive, real, attempts):
    """Random calls that get past the shape rule, since only those reach a kernel."""
    parameters = inspect.signature(primitive.rule, eval_str=True).parameters.values()
    kinds = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    for _ in range(attempts):
        rank = rng.randrange(5)
        length = rng.choice([max(rank - 2, 1), rng.randrange(3)])
        attrs = {name: odd_attribute(rng, kind, length) for name, kind in kinds.items()}
        count = len(parameters) - len(kinds) + rng.choice([0, 0, 0, -1, 1])
        layouts = invented_operands(rng, count, rank)
        if real and rng.random() < 0.5:
            model, odd = rng.choice(real), rng.choice([None, *kinds])
            layouts = resized_operands(rng, model.inputs)
            attrs = {name: (attrs if name == odd else model.attrs)[name] for name in kinds}
        with suppress(TypeError, ValueError, OverflowError):
            yield Call(primitive, list(layouts), attrs, None)


@pytest.mark.parametrize("name", sorted(x.name for x in PRIMITIVES.values() if is_served(x)))
def test_a_primitive_with_odd_attributes(http, context_id, real_calls, name):
    rng, primitive = random.Random(name), PRIMITIVES[name]
    calls = accepted_calls(rng, primitive, real_calls[primitive], 1000 * ROUNDS)
    calls = list(islice(calls, 6 * ROUNDS))
    assert calls, "neither the operator table nor chance gave a valid call"
    headers = {"content-type": MSGPACK, "accept": "application/json"}
    for number, call in enumerate(calls, 1):
        outputs = [2 + position for position in range(len(call.outputs))]
        operands = [rng.choice([1, rng.randbytes(4096)]) if outputs else 1 for _ in call.inputs]
        instruction = Instruction(msgspec.Raw(encode(call.signature())), operands, outputs)
        batch = Batch(
            number,
            free=[*outputs, 99],
            wait="stream",
            acknowledge=[number - 1],
        )
        if number % 3:
            batch.instructions = [instruction]
        else:
            calls_inside = [(0, operands, outputs, 0)]
            parts = ([instruction.signature], calls_inside, [Slot(1, 4096)])
            batch.programs = [Definition(99, *parts, results=outputs[:1])]
            batch.instructions = [Instruction(NULL_SIGNATURES[0], [99], outputs[:1])]
        response = http.post(
            f"/v1/contexts/{context_id}/batches", content=encode(batch), headers=headers
        )
        assert_typed(response, call.signature())
        assert response.json()["replies"], "the call did not end"
