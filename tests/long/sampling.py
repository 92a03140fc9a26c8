"""A pytest plugin that keeps only a few of each test's parameter sets, the same ones each time."""

import zlib
from collections import defaultdict


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="How many parameter sets of each test to run.")


def pytest_collection_modifyitems(config, items):
    tests = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        tests[item.path, item.originalname].append(item)
    kept = {item for sets in tests.values() for item in sets[: config.getoption("sample")]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
