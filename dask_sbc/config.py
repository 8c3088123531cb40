"""The defaults, which live under `sbc` in Dask's configuration."""

from copy import deepcopy
from typing import Any

import dask.config

_DEFAULTS = {
    "size": 256,
    "fps": 30,
    "false-alarm-rate": 0.02,
    "block": [32, 128, 128],
    "shard-bytes": "64 MiB",
    "tile-cells": 600_000,
    "span-cells": 1_200_000,
    "scratch": None,
    "settle": "1s",
    "workers": None,
    "cache": None,
    "tune-allocator": None,
    "dashboard-address": "127.0.0.1:8787",
    "lease": "120s",
}
dask.config.update_defaults({"sbc": deepcopy(_DEFAULTS)})


def setting(name: str, given: Any = None) -> Any:
    """The value given, or else the configured one.

    If this module is first imported inside `dask.config.set`, the end of that block takes our defaults with it.
    """
    return dask.config.get(f"sbc.{name}", _DEFAULTS[name]) if given is None else given
