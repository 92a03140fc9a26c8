"""Naming a second device changes how a process runs, so these have a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

import opwire
from opwire.runtime.current import device_context, set_device


def test_pytorch_on_three_devices_of_two_nodes(two_nodes):
    program = Path(__file__).with_name("several_devices.py")
    environment = two_nodes | {"OPWIRE_DEVICES": "3"}
    subprocess.run([sys.executable, "-W", "error", program], env=environment, check=True)


def test_devices_close_with_their_connection(monkeypatch):
    monkeypatch.setenv("OPWIRE_DEVICES", "2")
    with opwire.connect("embedded") as first:
        second = device_context(1)
        assert second is not first and device_context(1) is second and device_context(0) is first
    assert second.closed


@pytest.mark.parametrize("count", ["0", "two", "129", "-1"])
def test_a_bad_count_is_named(monkeypatch, count):
    monkeypatch.setenv("OPWIRE_DEVICES", count)
    with pytest.raises(ValueError, match=f"OPWIRE_DEVICES is '{count}'"):
        set_device(1)
