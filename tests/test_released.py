"""A program written against a release keeps working: its names, arguments, config keys and flags are still there."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.fixtures import interface

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("fixtures/*/interface.json")
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(then, now):
    """How a call that suited the old parameters could fail, or mean something else, with the new ones."""
    positions = [[name for name, kind, _ in side if kind in POSITIONAL] for side in (then, now)]
    if positions[1][: len(positions[0])] != positions[0]:
        yield f"its positional arguments were {positions[0]}"
    today = {name: (kind, default) for name, kind, default in now}
    for name, kind, default in then:
        if kind.startswith("VAR"):
            if kind not in [kind for kind, _ in today.values()]:
                yield f"*{name} is gone"
        elif name not in today or default not in (None, today[name][1]):
            yield f"{name}={default} is gone or has another default"
    for name, (kind, default) in today.items():
        if default is None and not kind.startswith("VAR") and name not in [old[0] for old in then]:
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    "changed", [lambda b, a, c=1: 0, lambda a, b: 0, lambda a, b, c=2: 0, lambda a, b, c=1, *, d: 0]
)
def test_a_break_is_noticed(changed):
    then = interface.parameters(lambda a, b, c=1: 0)
    assert not list(breaks(then, interface.parameters(lambda a, b=0, c=1, d=2: 0)))
    assert list(breaks(then, interface.parameters(changed)))


@pytest.mark.parametrize("release", ["v1"])
def test_names_and_signatures(release):
    found = []
    for name, then in RELEASES[release]["signatures"].items():
        try:
            thing = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(f"{name} is gone")
            continue
        if then:
            now = interface.parameters(thing.__func__ if inspect.ismethod(thing) else thing)
            found += [f"{name}: {fault}" for fault in breaks(then, now)]
    assert found == []


@pytest.mark.parametrize("release", ["v1"])
@pytest.mark.parametrize("kind", ["config_keys", "flags"])
def test_config_keys_and_flags(release, kind):
    assert set(RELEASES[release][kind]) - set(getattr(interface, kind)()) == set()


@pytest.mark.parametrize(
    "name",
    [
        "mhc.data.compression:read_blocks",
        "mhc.data.text:read_text",
        "mhc.ops.experts:multiplier",
        "mhc.ops.experts:product_dtype",
        "mhc.ops.routing:check_tokens",
        "mhc.ops.streams:by_token",
    ],
)
def test_a_helper_is_still_where_it_was_released(name):
    assert callable(pkgutil.resolve_name(name))
