"""A compiled function follows the globals, closure variables and attributes that it reads."""

import gc
import importlib
import itertools
import os
import random
import sys
import types
import weakref
from dataclasses import astuple, dataclass
from functools import cache, partial

import numpy as np
import pytest
import tqdm
from numpy.testing import assert_array_equal
from sklearn.preprocessing import StandardScaler

import opwire
from opwire.transforms.compiling import variants

pytestmark = pytest.mark.usefixtures("remote")

RATE = 1.0


@pytest.fixture
def traces(monkeypatch):
    """Has an item for each trace."""
    found, recorded = [], variants.recorded
    monkeypatch.setattr(variants, "recorded", lambda *args: found.append(1) or recorded(*args))
    return found


def scaled(x):
    return x * RATE


@cache
def scaler():
    return lambda x: x * RATE


class Base:
    shift = 0

    def __call__(self, x):
        return self.shifted(x) * self.scale

    def shifted(self, x):
        return x + self.shift


class Layer(Base):
    def __init__(self):
        self.size, self.weight = 2, opwire.ones(2)

    @property
    def scale(self):
        return self.size

    def __call__(self, x):
        return super().__call__(x) * self.weight


class Slotted:
    __slots__ = ("rate",)


class Builder:
    def __init__(self):
        self.rate = RATE


def assert_follows(function, changes, traces, *statics):
    """Each change shows in the next result, and nothing else causes a trace."""
    compiled, x, results = opwire.compile(function), opwire.ones(2), []
    for count, change in enumerate([lambda: None, *changes], 1):
        change()
        results.append(expected := function(x, *statics).numpy())
        for _ in range(2):
            assert_array_equal(compiled(x, *statics).numpy(), expected, strict=True)
        assert len(traces) == count
    assert all(a.tobytes() != b.tobytes() for a, b in itertools.pairwise(results))


@pytest.mark.parametrize(
    "function",
    [
        scaled,
        lambda x: scaled(x) + 1,
        lambda x: opwire.stack([x * RATE for _ in range(2)]),
        opwire.grad(lambda x: scaled(x).sum()),
        opwire.vmap(opwire.grad(scaled)),
        lambda x, inner=opwire.compile(scaled): inner(x),  # noqa: B008
        partial(lambda f, x: f(x), scaled),
        lambda x: scaler()(x),
        lambda x: x * Builder().rate,
    ],
)
def test_a_rebound_global(function, traces, monkeypatch):
    compiled, x = opwire.compile(function), opwire.ones(2)
    for rate in (1.0, 5.0, 0.0, -0.0, opwire.asarray(3.0), np.float64(7), 5.0):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert compiled(x).numpy().tobytes() == opwire.vmap(function)(x[None])[0].numpy().tobytes()
    assert len(traces) == 6


def test_a_rebound_closure_variable_keeps_its_type(traces):
    compiled, x = opwire.compile(lambda x: x * rate), opwire.ones(1, "int8")
    for rate in (1, 1.0, 1, float("nan"), float("nan")):
        assert_array_equal(compiled(x).numpy(), (x * rate).numpy(), strict=True)
    assert len(traces) == 3


def test_arrays_and_containers(traces):
    array, table = np.ones(2), {"sizes": [1, 2], "weights": [opwire.ones(2)], "options": set()}
    table["itself"] = table

    def function(x):
        return x * array * sum(table["sizes"]) + sum(table["weights"]) + len(table["options"])

    changes = [
        lambda: array.__setitem__(1, 3),
        lambda: array.resize((2, 1)),
        lambda: table["sizes"].append(4),
        lambda: table["sizes"].__setitem__(0, 2),
        lambda: table["weights"].__setitem__(0, opwire.zeros(2)),
        lambda: table["options"].add("fast"),
        lambda: table.update(sizes=(9,)),
    ]
    assert_follows(function, changes, traces)


@pytest.mark.parametrize("route", ["closure", "argument", "itself", "method"])
def test_attributes(route, traces, monkeypatch):
    layers = [layer := Layer()]
    function, *statics = {
        "closure": [lambda x: sum(f(x) for f in layers)],
        "argument": [lambda x, f: f(x), layer],
        "itself": [layer],
        "method": [layer.__call__],
    }[route]
    changes = [
        lambda: setattr(layer, "size", 3),
        lambda: setattr(layer, "weight", opwire.full(2, 2.0)),
        lambda: monkeypatch.setattr(Base, "shift", 1),
        lambda: setattr(layer, "shift", 2),
        lambda: monkeypatch.setattr(Layer, "shifted", lambda self, x: -x, raising=False),
    ]
    assert_follows(function, changes, traces, *statics)


def test_modules_slots_and_computed_names(traces, monkeypatch):
    module, slotted, options = types.ModuleType("settings"), Slotted(), types.SimpleNamespace(a0=1)
    module.rate = slotted.rate = 1
    monkeypatch.setitem(sys.modules, "settings", module)

    def function(x):
        from settings import rate  # noqa: PLC0415

        chosen = getattr(options, f"a{x.ndim - 1}") * getattr(options, "b", 1)
        return x * rate * slotted.rate * chosen

    owners = [(module, "rate"), (slotted, "rate"), (options, "a0"), (options, "b")]
    assert_follows(function, [partial(setattr, *pair, 2) for pair in owners], traces)


def test_names_that_the_code_does_not_spell_out(traces, monkeypatch):
    @dataclass
    class Settings:
        size: int

    settings = Settings(1)
    changes = [partial(monkeypatch.setenv, "RATE", "3"), partial(setattr, settings, "size", 2)]
    assert_follows(
        lambda x: x * int(os.getenv("RATE", "1")) * astuple(settings)[0], changes, traces
    )
    compiled = opwire.compile(lambda x: x * globals()["RATE"])
    for rate in (2, 3):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert compiled(opwire.ones(())).item() == rate


def test_a_list_that_is_only_written_through_may_grow():
    caches = [opwire.zeros(())]

    @opwire.compile
    def store():
        caches[-1][...] += 1

    store()
    caches.append(opwire.zeros(()))
    store()
    assert [x.item() for x in caches] == [1, 1]


def test_a_lookup_is_refused():
    with pytest.raises(TypeError, match="call lookup outside"):
        opwire.compile(lambda: opwire.lookup("weights"))()


def test_what_is_not_read_causes_no_trace(traces):
    @dataclass(frozen=True)
    class Settings:
        inner: object

    count, log, counts, layer = 0, [], {"calls": 0}, Layer()
    layer.calls = 0

    @opwire.compile
    def function(x, settings):
        nonlocal count
        count += 1
        counts["calls"] += 1
        layer.calls += 1
        layer.last = x
        log.append(x)
        return layer(x) * settings.inner.inner

    for step in range(3):
        layer.history = step
        layer.weight += 1
        assert function(opwire.ones(2), Settings(Settings(2)))[0].item() == 4 * (2 + step)
    assert len(traces) == count == counts["calls"] == layer.calls == len(log) == 1


def counting():
    count = 0

    def function(x):
        nonlocal count
        count = (count + 1) % 2
        return x * count

    return function


def drawing():
    random.seed(0)
    np.random.seed(0)
    return lambda x: x * random.random() + np.random.rand()


@pytest.mark.parametrize(
    "make",
    [
        counting,
        drawing,
        lambda: partial(lambda rng, x: x * rng.random(), np.random.default_rng(0)),
        lambda: partial(lambda draw, x: x * draw(), random.Random(0).random),
        lambda: partial(lambda numbers, x: x * next(numbers), itertools.count()),
        lambda: partial(lambda numbers, x: x * numbers.pop(), [1, 2, 3, 4]),
    ],
)
def test_a_function_that_changes_what_it_reads_is_traced_at_each_call(make):
    def results(function):
        return [function(opwire.ones(())).item() for _ in range(4)]

    assert results(opwire.compile(make())) == results(make())


def test_a_name_that_keeps_changing_warns_and_keeps_no_old_tensors():
    compiled, x = opwire.compile(lambda x: x * weight), opwire.ones(1)
    with pytest.warns(RuntimeWarning, match="pass the values that change as arguments"):
        for n in range(70):
            weight = opwire.full(1, n)
            assert compiled(x).item() == n
    assert opwire.memory_stats()["buffers"] == 3


def test_guards_keep_no_object_alive():
    class Tree:
        @opwire.compile
        def __call__(self, x):
            return x * self.children[0].parent.rate

    tree = Tree()
    tree.rate, tree.children = 2, [types.SimpleNamespace(parent=tree)]
    assert tree(opwire.ones(())).item() == 2
    tree = weakref.ref(tree)
    gc.collect()
    assert tree() is None


def test_too_much_to_check_is_refused():
    table, rows = np.zeros(2**17 + 1), [[n] for n in range(20_000)]
    with pytest.raises(TypeError, match=r"with `table`.* over 1 MiB.*pass it as an argument"):
        opwire.compile(lambda x: x + table)(opwire.ones(1))
    with pytest.raises(TypeError, match=r"with `rows`.* over 32768 values"):
        opwire.compile(lambda x: x + rows[0][0])(opwire.ones(1))


def test_writes_that_would_be_lost_are_refused():
    def replace(state):
        state["weight"] = state["weight"] + 1

    with pytest.raises(TypeError, match="writes to an argument that is a NumPy array"):
        opwire.compile(lambda x: x.__iadd__(1))(np.ones(2))
    with pytest.raises(TypeError, match="puts a new tensor in a list or dict argument"):
        opwire.compile(replace)({"weight": opwire.ones(1)})
    returned = opwire.compile(lambda state: replace(state) or state)({"weight": opwire.ones(1)})
    assert returned["weight"].item() == 2
    layer = Layer()
    compiled = opwire.compile(lambda: setattr(layer, "weight", layer.weight + 1))
    compiled()
    with pytest.raises(TypeError, match="write it into an existing tensor"):
        compiled()


def test_a_test_of_a_number_s_very_type():
    compiled = opwire.compile(lambda x, n: x * n if type(n) is int else -x)
    assert [compiled(opwire.ones(()), n).item() for n in (1, 2, 3, 1.0)] == [1, 2, 3, -1]


def in_a_module(source):
    names = {"__name__": "program", "np": np, "opwire": opwire}
    exec(source, names)
    return names


HOLDERS = {
    "a = UserDict(k=1)": ("a['k']", "a['k'] = 2"),
    "a = ChainMap({}, {'k': 1})": ("a['k']", "a['k'] = 2"),
    "d = {'k': 1}; a = MappingProxyType(d)": ("a['k']", "d['k'] = 2"),
    "d = {'k': 1}; a = d.values()": ("sum(a)", "d['k'] = 2"),
    "a = array.array('d', [1])": ("a[0]", "a.insert(0, 2)"),
    "a = threading.local(); a.k = 1": ("a.k", "a.k = 2"),
    "a = contextvars.ContextVar('a', default=1)": ("a.get()", "a.set(2)"),
    "o = Box(); a = weakref.ref(o)": ("a().k", "o.k = 2"),
    "o = Box(); o.k = 1; a = weakref.proxy(o)": ("a.k", "o.k = 2"),
    "a = np.empty(1, object); a[0] = [1]": ("a[0][0]", "a[0][0] = 2"),
    "a = ConfigParser(); a['s'] = {'k': 1}; s = a['s']": ("s.getint('k')", "a['s']['k'] = '2'"),
    "k = 1; a = singledispatch(abs); a.register(int, lambda _: k)": ("a(0)", "k = 2"),
    "xp = np": ("len(xp.__name__)", "xp = opwire"),
    "a = 1": ("abs(a)", "abs = lambda _: 2"),
    "a = np.zeros((2**18, 1))": ("len(a) + a.shape[1]", "a = a[1:]"),
    "a = Box(); a.rows = [[]] * 40_000": ("len(a.rows)", "a.rows.pop()"),
    "a = np.ones(2)": ("float(a[0]) / len(a)", "a[0] = 2"),
    "a = Box(); a.b = np.ones(2); g = lambda: float(a.b[0])": ("a.b.size * g()", "a.b[0] = 2"),
}
IMPORTS = """
import array, contextvars, itertools, queue, threading, weakref
import numpy.random as npr
from collections import ChainMap, UserDict
from configparser import ConfigParser
from functools import singledispatch
from types import MappingProxyType
class Box:
    k = 1
"""


@pytest.mark.parametrize("setup", HOLDERS)
def test_other_ways_to_hold_a_value(setup, traces):
    value, change = HOLDERS[setup]
    names = in_a_module(f"{IMPORTS}{setup}\ndef f(x): return x * ({value})")
    assert_follows(names["f"], [lambda: exec(change, names)], traces)


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("npr.seed(0)", "npr.rand()"),
        ("a = itertools.count()", "sum(itertools.islice(a, 2))"),
        ("a = queue.Queue(); [*map(a.put, range(3))]", "a.get()"),
    ],
)
def test_other_sources_of_new_values(setup, value):
    def results(wrap):
        function = wrap(in_a_module(f"{IMPORTS}{setup}\ndef f(x): return x * {value}")["f"])
        return [function(opwire.ones(())).item() for _ in range(3)]

    assert results(opwire.compile) == results(lambda function: function)


def test_an_attribute_that_is_set_and_then_read_is_not_traced_for_ever(traces):
    layer = Layer()

    @opwire.compile
    def function(x):
        layer.hidden = x * 2
        layer.outputs = [layer.hidden + 1]
        return layer.outputs[-1] * 3

    assert [function(opwire.full((), n)).item() for n in range(5)] == [3, 9, 15, 21, 27]
    assert len(traces) <= 2


def test_installed_libraries_are_not_read_but_their_objects_are_guarded(embedded):
    scaler = StandardScaler().fit([[1.0], [3.0]])

    @opwire.compile
    def centred(x):
        for _ in tqdm.trange(1, disable=True):
            x = x - scaler.mean_
        return x

    x = opwire.zeros(1)
    assert centred(x).tolist() == centred(x).tolist() == [-2]
    scaler.fit([[5.0], [7.0]])
    assert centred(x).tolist() == [-6]


def test_an_installed_package_that_defines_the_function_is_guarded(embedded, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_model.py").write_text("SCALE = 2\ndef step(x): return x * SCALE")
    monkeypatch.syspath_prepend(folder)
    model = importlib.import_module("installed_model")
    step, x = opwire.compile(opwire.vmap(model.step)), opwire.ones(1)
    assert step(x).tolist() == [2]
    model.SCALE = 3
    assert step(x).tolist() == [3]
