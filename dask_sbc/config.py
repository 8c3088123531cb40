"""The settings, which live under `sbc` in Dask's configuration: their defaults, and their validation."""

import math
import os
import re
from collections.abc import Callable
from copy import deepcopy
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, NamedTuple

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from dask_sbc.errors import SbcError

LOWEST_RATE = 1e-100
"""The lowest false-alarm rate. Its inverse must stay far from overflowing."""


class Validator(NamedTuple):
    """`parse` converts a value or raises, and `wanted` describes the valid values for the error message."""

    wanted: str
    parse: Callable[[Any], Any]

    def apply(self, label: str, value: Any) -> Any:
        try:
            return self.parse(value)
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError):
            raise SbcError(f"{label} must be {self.wanted}, not {value!r}") from None


def _within(low: float, high: float = 1e18, kind: type = Real, read: Callable[[Any], Any] | None = None) -> Any:
    def parse(value: Any) -> Any:
        number: Any = value if read is None else read(value)
        if not (isinstance(number, kind) and low <= number <= high):  # type: ignore[operator]
            raise ValueError
        return number

    return parse


def _or_none(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else parse(value)


def _block(value: Any) -> Any:
    if len([*map(_within(1, 2**31 - 1, Integral), value)]) != 3:
        raise ValueError
    return value


def _address(value: Any) -> Any:
    """Dask takes a port, a host, both, or several of those."""
    for address in value if isinstance(value, list) else [value] if isinstance(value, int) else str.split(value, ","):
        if isinstance(address, str) and (port := re.search(r":([^:\]/]+)/?$", address)):
            _within(0, 2**16 - 1, read=int)(port[1])
    return value


def _age(value: Any) -> Any:
    """Require a unit, and refuse "M". Days read as seconds, or months as minutes, would delete everything."""
    if not (isinstance(value, timedelta) or (value[:1].isdecimal() and value[-1].isalpha() and value[-1] != "M")):
        raise ValueError
    return parse_timedelta(value)


FPS = Validator("above 0, from 1e-6 to 1e9", _within(1e-6, 1e9))
AGE = Validator("a time with a unit, such as 90m, 12h, 30d or 4w", _within(0, 1e10, read=_age))
MAX_SIZE = Validator("a size of 1MB or more, such as 500MB", _within(1e6, read=lambda size: parse_bytes(str(size))))
_CELLS = Validator("a number of cells above 0", _within(1, math.inf))
_SETTINGS: dict[str, tuple[Any, Validator]] = {
    "size": (256, Validator("a whole number of at least 4 pixels, and below 2**31", _within(4, 2**31 - 1, Integral))),
    "fps": (30, FPS),
    "false-alarm-rate": (0.02, Validator("between 0 and 1, such as 0.02 for 2%", _within(LOWEST_RATE, 1 - 1e-16))),
    "block": ([32, 128, 128], Validator("three whole numbers above 0, such as [32, 128, 128]", _block)),
    "shard-bytes": ("64 MiB", Validator("a size above 0, such as 64MiB", _within(1, read=parse_bytes))),
    "tile-cells": (600_000, _CELLS),
    "span-cells": (3_800_000, _CELLS),
    "scratch": (None, Validator("a path or URL", _or_none(os.fspath))),
    "settle": ("1s", Validator("a time such as 0s, 90s or 5m", _within(0, 1e9, read=parse_timedelta))),
    "workers": (None, Validator("a whole number of processes", _or_none(_within(0, kind=Integral)))),
    "cache": (None, Validator("a size such as 500MB", _or_none(_within(0, read=parse_bytes)))),
    "tune-allocator": (None, Validator("true or false", _or_none({True: True, False: False}.__getitem__))),
    "dashboard-address": ("127.0.0.1:8787", Validator("an address such as 127.0.0.1:8787", _or_none(_address))),
    "notify-timeout": ("10s", Validator("a time above 0, such as 10s", _within(1e-3, 1e6, read=parse_timedelta))),
    "segment": ("8s", Validator("a time from 1s to 10m", _within(1, 600, read=parse_timedelta))),
    "lease": ("120s", Validator("a time above 0, such as 120s or 5m", _within(1e-3, 1e9, read=parse_timedelta))),
}
dask.config.update_defaults({"sbc": {name: deepcopy(default) for name, (default, _) in _SETTINGS.items()}})


def setting(name: str, given: Any = None) -> Any:
    """The value given for the option of this name, or else the configured one. Times are in seconds, sizes in bytes.

    A wrong value raises `SbcError`. The default is passed to Dask again, because Dask drops it at the end of a
    `dask.config.set` block in which this module was first imported.
    """
    default, rule = _SETTINGS[name]
    if given is not None:
        return rule.apply(f"--{name}", given)
    variable = f"DASK_SBC__{name.upper().replace('-', '_')}"
    return rule.apply(f"the setting sbc.{name} ({variable})", dask.config.get(f"sbc.{name}", default))


def check_settings() -> None:
    """Raise for any wrong setting, so that it is not found in the middle of a run."""
    for name in _SETTINGS:
        setting(name)
