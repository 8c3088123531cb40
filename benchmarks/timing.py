"""Running commands on one core, and stating ratios with their spread."""

import os
import subprocess
import sys
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A child inherits its parent's peak memory, so a small process stands between us and the command.
_METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, time.perf_counter() - began, used.ru_maxrss, file=sys.stderr)
"""


class Usage(NamedTuple):
    """The CPU seconds of a command and all its children, its wall seconds, peak megabytes and output."""

    cpu: float
    wall: float
    megabytes: float
    output: str


def measure(*command: object) -> Usage:
    core = max(os.sched_getaffinity(0))
    pinned = ["taskset", "--cpu-list", str(core), sys.executable, "-S", "-c", _METER, *map(str, command)]
    ran = subprocess.run(pinned, capture_output=True, env=os.environ | ONE_THREAD, text=True)
    if ran.returncode:
        raise RuntimeError(f"{command} failed: {ran.stderr}")
    cpu, wall, kilobytes = map(float, ran.stderr.splitlines()[-1].split())
    return Usage(cpu, wall, kilobytes / 1024, ran.stdout)


def sbc_command(*arguments: object) -> Usage:
    return measure(sys.executable, "-m", "dask_sbc", *arguments)


def spread(values: Sequence[float], unit: str = "x", digits: int = 1) -> str:
    return f"{median(values):.{digits}f}{unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"
