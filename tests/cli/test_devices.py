from types import SimpleNamespace

import jax
import pytest

from autopar.cli.devices import describe, find_devices
from autopar.errors import AutoparError
from tests.cli.commands import run_python

THREE_BY_FLAG = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}


@pytest.mark.parametrize(
    ("call", "variables", "found_and_present"),
    [
        ("find_devices()", {}, "8 8"),
        ("find_devices(12)", {}, "12 12"),
        ("find_devices()", THREE_BY_FLAG, "3 3"),
        ("find_devices(2)", THREE_BY_FLAG, "2 3"),
        ("find_devices()", {"JAX_NUM_CPU_DEVICES": "5"}, "5 5"),
        ("jax.devices() and find_devices()", {}, "1 1"),
    ],
    ids=["default", "asked for", "the user's flag", "part of the user's", "the user's variable", "too late"],
)
def test_emulation_in_a_fresh_process(call, variables, found_and_present):
    script = f"import jax; from autopar.cli.devices import find_devices; print(len({call}), jax.device_count())"
    done = run_python("-c", script, **variables)
    assert done.stdout.strip() == found_and_present, done.stderr


def test_accelerators_are_used_and_named(monkeypatch):
    cards = [SimpleNamespace(platform="gpu", device_kind="NVIDIA H100")] * 2
    monkeypatch.setattr(jax, "devices", lambda: cards)
    assert describe(find_devices()) == "2 NVIDIA H100 devices"
    assert describe(find_devices(1)) == "1 NVIDIA H100 device"
    with pytest.raises(AutoparError, match=r"4 devices were asked for.*JAX_PLATFORMS=cpu"):
        find_devices(4)
