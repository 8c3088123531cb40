"""Kernels compile on any processor, and wherever their cache can or cannot go."""

import os
import subprocess
import sys
from pathlib import Path

from numba.core import caching

from dask_sbc.jit import kernel


def double(value):
    return 2 * value


def test_a_kernel_is_compiled_once_and_then_read_from_the_cache():
    assert kernel(double)(3) == 6
    again = kernel(double)
    assert again(4) == 8 and sum(again.stats.cache_hits.values()) == 1


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    compiled = kernel(double)
    assert compiled(3) == 6 and compiled.stats.cache_path is None


def test_the_vector_kernels_are_right_without_vector_extensions():
    oracles = (
        "test_index.py::test_distance_equals_the_oracle",
        "test_mixture.py::test_the_kernels_do_not_overflow_on_full_masks",
    )
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *oracles],
        cwd=Path(__file__).parent,
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
